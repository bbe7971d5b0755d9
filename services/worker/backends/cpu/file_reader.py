"""Calls of kernels/reading.cpp, which reads, hashes and lays out each panel while that is in the core's cache."""

import contextlib
import ctypes
import itertools
import os
from collections.abc import Callable, Sequence

import numpy as np
import xxhash

from ....common.units import ceil_div
from ..file_reader import FileRows
from . import native

_BYTES_BETWEEN_REPORTS = 16 << 20


class RowDigest:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._library, self._rows, self.sums = library, 0, (ctypes.c_uint32 * native.DIGEST_WORDS)()

    def update(self, rows: memoryview) -> None:
        self._library.hash_matrix_rows(
            self.sums, np.asarray(rows).ctypes.data, self._rows, len(rows), rows.nbytes // len(rows)
        )
        self._rows += len(rows)

    def hexdigest(self) -> str:
        return xxhash.xxh3_64_hexdigest(bytes(self.sums))


class CpuFileReader:
    def __init__(self, library: ctypes.CDLL, cores: int) -> None:
        self._library, self.cores = library, cores

    def new_digest(self) -> RowDigest:
        return RowDigest(self._library)

    def read(
        self, matrix: native.Matrix, place: int, sources: Sequence[FileRows], progress: Callable[[int], None]
    ) -> list[str]:
        digests, total = [self.new_digest() for _ in sources], sum(each.rows * each.row_bytes for each in sources)
        panels, starts = (
            ceil_div(matrix.outputs, native.PANEL),
            itertools.accumulate((each.rows for each in sources), initial=0),
        )
        step, error = ceil_div(panels, ceil_div(total, _BYTES_BETWEEN_REPORTS)), ctypes.c_int32()
        with contextlib.ExitStack() as stack:
            opened = {file: stack.enter_context(file.descriptor()) for file in {each.file for each in sources}}
            described = (native.FileRows * len(sources))()
            for own, source, start, digest in zip(described, sources, starts, digests, strict=False):
                own.offset, own.row_bytes, own.sums = source.offset, source.row_bytes, ctypes.addressof(digest.sums)
                own.descriptor, own.type = opened[source.file], native.TYPE_CODES[source.dtype]
                own.first_row, own.count, own.first_column = start, source.rows, source.first_column
            for first in range(0, panels, step):
                end = min(panels, first + step)
                failed = self._library.read_matrix_panels(matrix, place, first, end, described, len(sources), error)
                if failed >= 0:
                    raise sources[failed].file.fault(OSError(error.value, os.strerror(error.value)) if error else None)
                progress(total * end // panels)
        return [digest.hexdigest() for digest in digests]
