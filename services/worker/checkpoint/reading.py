"""Tensors' bytes, from where they are stored."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...common.errors import Diagnosis, brief
from .headers import ELEMENT_BYTES, StoredTensor

_CHUNK_BYTES = 1 << 20

Chunks = Iterator[NDArray[Any]]


class Part(NamedTuple):
    tensor: StoredTensor
    rows: range  # A tensor with no dimension has one row.


def read_in_order(parts: Sequence[Part]) -> Iterator[Chunks]:
    """For each part, its whole rows as integers of the elements' size. A chunk holds until the next is asked for."""
    return map(_read_rows, parts)


def _read_rows(part: Part) -> Chunks:
    tensor, rows, row_shape = part.tensor, len(part.rows), part.tensor.shape[1:]
    row_bytes = math.prod(row_shape) * ELEMENT_BYTES[tensor.code]
    step = max(64, _CHUNK_BYTES // row_bytes // 64 * 64)
    buffer = np.empty((min(step, rows), *row_shape), f"<i{ELEMENT_BYTES[tensor.code]}")
    try:
        with tensor.path.open("rb") as file:
            file.seek(tensor.offset + part.rows.start * row_bytes)
            for first in range(0, rows, step):
                chunk = buffer[: rows - first]
                if file.readinto(chunk.data) != chunk.nbytes:
                    raise OSError("the file became shorter after its header was checked")
                yield chunk
    except OSError as error:
        raise Diagnosis(
            f"cannot read {tensor.path.name}",
            where="loading the weights",
            because=brief(error),
            fix="check the disk, and that nothing is writing to the file",
        ) from None
