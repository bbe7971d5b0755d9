"""Carry out a plan. Tensors pass through one small buffer into the back end's layout, so weights are held once."""

import math
from collections.abc import Callable, Iterator, Mapping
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


def allocate_weights(plan: Plan, backend: Backend) -> dict[str, Any]:
    """Room for each parameter, by name."""
    return {
        each.name: backend.new_vector(np.zeros(each.shape, np.float32))
        if each.kind is Kind.VECTOR
        else backend.new_matrix(each.shape, each.kind is Kind.GATED_MATRIX)
        for each in plan.parameters
    }


def randomize_weights(plan: Plan, weights: Mapping[str, Any], backend: Backend) -> None:
    """The same every time, so that two workers agree."""
    for parameter in plan.parameters:
        seed = xxhash.xxh32_intdigest(repr(parameter.sources).encode())
        if parameter.kind is Kind.VECTOR:
            values = np.random.default_rng(seed).uniform(0.5, 1.5, parameter.shape).astype(np.float32)
            backend.write_vector(weights[parameter.name], values)
        else:
            backend.write_random(weights[parameter.name], parameter.shape, seed)


def read_weights(
    plan: Plan, weights: Mapping[str, Any], backend: Backend, progress: Callable[[int], None]
) -> dict[str, str]:
    """Return a digest of each part of a tensor that was read. `progress` gets the bytes so far, of `plan.bytes_kept`."""
    digests, done = {}, 0
    for parameter in plan.parameters:
        is_vector = parameter.kind is Kind.VECTOR
        values = np.empty(parameter.shape if is_vector else 0, np.float32)
        row = 0
        for source in parameter.sources:
            digest = xxhash.xxh3_64()
            for chunk in _read_rows(plan.tensors[source.tensor], *source.kept):
                if is_vector:
                    values[row : row + len(chunk.bits)] = chunk.to_float32()
                else:
                    backend.write_rows(weights[parameter.name], row, chunk)
                digest.update(chunk.bits.data)
                row, done = row + len(chunk.bits), done + chunk.bits.nbytes
                progress(done)
            digests[f"{source.tensor} {source.kept}"] = digest.hexdigest()
        if is_vector:
            backend.write_vector(weights[parameter.name], values)
    return digests


def _read_rows(tensor: StoredTensor, kept: range, columns: range | None = None) -> Iterator[RawArray]:
    """Yield rows, in order. They are read whole, and then cut. Each chunk is overwritten by the next."""
    dtype, rows, row_shape = DTYPE_OF_CODE[tensor.code], len(kept), tensor.shape[1:]
    row_bytes = math.prod(row_shape) * dtype.size
    step = max(64, _CHUNK_BYTES // row_bytes // 64 * 64)
    buffer = np.empty((min(step, rows), *row_shape), dtype.bits)
    try:
        with tensor.path.open("rb") as file:
            file.seek(tensor.offset + kept.start * row_bytes)
            for first in range(0, rows, step):
                chunk = buffer[: rows - first]
                if file.readinto(chunk.data) != chunk.nbytes:
                    raise OSError("the file became shorter after its header was checked")
                yield RawArray(
                    np.ascontiguousarray(chunk[:, columns.start : columns.stop]) if columns else chunk, dtype
                )
    except OSError as error:
        raise Diagnosis(
            f"cannot read {tensor.path.name}",
            where="loading the weights",
            because=brief(error),
            fix="check the disk, and that nothing is writing to the file",
        ) from None
