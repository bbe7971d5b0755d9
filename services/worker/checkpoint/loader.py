"""Carry out a plan. Tensors pass through one small buffer into the back end's layout, so weights are held once."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import xxhash

from ..backends.interface import Backend
from ..dtypes import RawArray
from .headers import DTYPE_OF_CODE
from .parameters import Kind
from .plan import Plan
from .reading import Chunks, Part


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
    plan: Plan,
    weights: Mapping[str, Any],
    backend: Backend,
    read: Callable[[list[Part]], Iterator[Chunks]],
    progress: Callable[[int], None],
) -> dict[str, str]:
    """Return a digest of each part of a tensor read. `progress` gets the bytes so far, of `plan.bytes_kept`."""
    digests, done = {}, 0
    sources = [source for parameter in plan.parameters for source in parameter.sources]
    parts = read([Part(plan.tensors[source.tensor], source.kept[0]) for source in sources])
    for parameter in plan.parameters:
        is_vector = parameter.kind is Kind.VECTOR
        values = np.empty(parameter.shape if is_vector else 0, np.float32)
        row = 0
        for source in parameter.sources:
            digest = xxhash.xxh3_64()
            for whole_rows in next(parts):
                bits = np.ascontiguousarray(whole_rows[:, *(slice(kept.start, kept.stop) for kept in source.kept[1:])])
                chunk = RawArray(bits, DTYPE_OF_CODE[plan.tensors[source.tensor].code])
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
