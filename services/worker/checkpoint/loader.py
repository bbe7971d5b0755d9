"""Carry out a plan. Tensors pass through one small buffer into the back end's layout, so weights are held once."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import xxhash

from ...common.errors import Diagnosis, brief
from ..backends.interface import Backend
from ..dtypes import RawArray
from .headers import DTYPE_OF_CODE, StoredTensor
from .parameters import Kind
from .plan import Plan

_CHUNK_BYTES = 1 << 20


def load_weights(plan: Plan, backend: Backend, progress: Callable[[int, int], None]) -> tuple[dict[str, Any], str]:
    """Return each parameter by name, and a digest of all the bytes read."""
    total = sum(math.prod(tensor.shape) * DTYPE_OF_CODE[tensor.code].size for tensor in plan.tensors.values())
    weights: dict[str, Any] = {}
    digest, done = xxhash.xxh3_128(), 0
    for parameter in plan.parameters:
        is_vector = parameter.kind is Kind.VECTOR
        values = np.empty(parameter.shape if is_vector else 0, np.float32)
        matrix = None if is_vector else backend.new_matrix(parameter.shape, parameter.kind is Kind.GATED_MATRIX)
        row = 0
        for source in parameter.sources:
            for chunk in _read_rows(plan.tensors[source.tensor]):
                if matrix is None:
                    values[row : row + len(chunk.bits)] = chunk.to_float32()
                else:
                    backend.write_rows(matrix, row, chunk)
                digest.update(chunk.bits.data)
                row, done = row + len(chunk.bits), done + chunk.bits.nbytes
                progress(done, total)
        weights[parameter.name] = backend.new_vector(values) if matrix is None else matrix
    return weights, digest.hexdigest()


def _read_rows(tensor: StoredTensor) -> Iterator[RawArray]:
    """Yield whole rows, in order. Each chunk is overwritten by the next."""
    dtype, (rows, *row_shape) = DTYPE_OF_CODE[tensor.code], tensor.shape
    step = max(64, _CHUNK_BYTES // (math.prod(row_shape) * dtype.size) // 64 * 64)
    buffer = np.empty((min(step, rows), *row_shape), dtype.bits)
    try:
        with tensor.path.open("rb") as file:
            file.seek(tensor.offset)
            for first in range(0, rows, step):
                chunk = buffer[: rows - first]
                if file.readinto(chunk.data) != chunk.nbytes:
                    raise OSError("the file became shorter after its header was checked")
                yield RawArray(chunk, dtype)
    except OSError as error:
        raise Diagnosis(
            f"cannot read {tensor.path.name}",
            where="loading the weights",
            because=brief(error),
            fix="check the disk, and that nothing is writing to the file",
        ) from None
