"""Tensors' rows, from where they are stored."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...common.settings.loader import LoaderOptions
from ...common.sources import Pace
from .headers import ELEMENT_BYTES, StoredTensor
from .read_ahead import Span, read_ahead

_CHUNK_BYTES = 1 << 20
_ROW_MULTIPLE = 64  # Of every chunk but a part's last.
_own = threading.local()

Chunks = Iterator[NDArray[Any]]


class TensorRows(NamedTuple):
    tensor: StoredTensor
    rows: range  # A tensor with no dimension has one row. Interleaved heads are taken whole.


Read = Callable[[Sequence[TensorRows]], Iterator[Chunks]]


@dataclass(frozen=True)
class Reader:
    """A model's storage. It can be called as a `Read`."""

    pace: Pace
    options: LoaderOptions

    def __call__(self, parts: Sequence[TensorRows]) -> Iterator[Chunks]:
        return read_in_order(parts, self.pace, self.options)

    def direct_threads(self, cores: int) -> int:
        """How many threads should each read for itself, with no buffer between them. 0 if none should."""
        if not self.pace.is_local or self.options.memory_limit is not None:
            return 0
        return self.options.concurrency or max(cores, self.pace.concurrency)


def read_directly(parts: Sequence[TensorRows]) -> Iterator[Chunks]:
    """As `read_in_order`, but on the calling thread, and only when a chunk is asked for."""

    def chunks(part: TensorRows) -> Chunks:
        for rows in _cut(part):
            file, offset, size = _span(part.tensor, rows)
            if len(getattr(_own, "buffer", ())) < size:
                _own.buffer = np.empty(size, np.uint8)
            file.read_into(offset, (raw := _own.buffer[:size]).data)
            yield _as_rows(raw, part.tensor, len(rows))

    return map(chunks, parts)


def read_in_order(parts: Sequence[TensorRows], pace: Pace, options: LoaderOptions) -> Iterator[Chunks]:
    """For each part, its whole rows as integers of the elements' size.

    A chunk holds until the next is asked for, of any part. To ask for a part gives up what is left of the one before.
    """
    cuts = [_cut(part) for part in parts]
    spans = [_span(part.tensor, rows) for part, cut in zip(parts, cuts, strict=True) for rows in cut]
    stream = read_ahead(spans, pace, options)  # Its threads and buffer go with the last iterator that uses it.
    for part, cut in zip(parts, cuts, strict=True):
        rest = zip(cut, stream, strict=False)
        yield (_as_rows(raw, part.tensor, len(rows)) for rows, raw in rest)
        for _ in rest:
            pass


def joined(chunks: Chunks) -> NDArray[Any]:
    """All of a part's rows, in memory of their own."""
    return np.concatenate([chunk.copy() for chunk in chunks])


def _row_bytes(tensor: StoredTensor) -> int:
    return math.prod(tensor.shape[1:]) * ELEMENT_BYTES[tensor.code]


def _cut(part: TensorRows) -> list[range]:
    if part.tensor.strides:  # Its rows may be spread over all its bytes, which are best read once.
        return [part.rows] if part.rows else []
    multiple = math.lcm(_ROW_MULTIPLE, part.tensor.interleaved_head or 1)
    step = max(1, _CHUNK_BYTES // (_row_bytes(part.tensor) * multiple or 1)) * multiple
    return [part.rows[first : first + step] for first in range(0, len(part.rows), step)]


def _span(tensor: StoredTensor, rows: range) -> Span:
    if strides := tensor.strides:
        width, shape = ELEMENT_BYTES[tensor.code], (len(rows), *tensor.shape[1:])
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        return Span(tensor.path, tensor.offset + rows.start * strides[0] * width, (last + 1) * width)
    row_bytes = _row_bytes(tensor)
    return Span(tensor.path, tensor.offset + rows.start * row_bytes, len(rows) * row_bytes)


def _as_rows(raw: NDArray[np.uint8], tensor: StoredTensor, rows: int) -> NDArray[Any]:
    elements, shape = raw.view(f"<i{ELEMENT_BYTES[tensor.code]}"), (rows, *tensor.shape[1:])
    if tensor.strides:
        strides = [stride * elements.itemsize for stride in tensor.strides]
        return np.lib.stride_tricks.as_strided(elements, shape, strides).copy()
    chunk = elements.reshape(shape)
    if head := tensor.interleaved_head:
        return chunk.reshape(rows // head, head // 2, 2, -1).swapaxes(1, 2).copy().reshape(chunk.shape)
    return chunk if chunk.flags.aligned else chunk.copy()
