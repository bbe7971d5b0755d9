"""Carry out a plan. Tensors pass through a small buffer into the back end's layout, so weights are held once."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ..backends.composite import Composite
from ..backends.interface import Backend
from ..dtypes import RawArray
from .headers import DTYPE_OF_CODE, ELEMENT_BYTES
from .parameters import Kind, Parameter, Source
from .pieces import pieces_of
from .plan import Plan
from .quantized.scheme import Arrays
from .reading import Chunks, Part


class _Transfer(NamedTuple):
    source: Source
    first_row: int
    write: Callable[[int, Any], None]  # Given a first row, and plain or packed rows.


def allocate_weights(plan: Plan, backend: Backend) -> dict[str, Any]:
    """Room for each parameter, by name."""

    def allocate(parameter: Parameter) -> Any:
        gated = parameter.kind is Kind.GATED_MATRIX
        if parameter.kind is Kind.VECTOR:
            return backend.new_vector(np.zeros(parameter.shape, np.float32))
        if pieces := tuple((form, backend.new_piece(form)) for form, _ in pieces_of(parameter, plan.schemes)):
            return Composite(pieces, parameter.shape[0], gated, parameter.kind is Kind.FLOAT_MATRIX)
        return backend.new_matrix(parameter.shape, gated)

    return {parameter.name: allocate(parameter) for parameter in plan.parameters}


def randomize_weights(plan: Plan, weights: Mapping[str, Any], backend: Backend) -> None:
    """The same every time, so that two workers agree."""
    for parameter in plan.parameters:
        seed, own = xxhash.xxh32_intdigest(repr(parameter.sources[0]).encode()), weights[parameter.name]
        if parameter.kind is Kind.VECTOR:
            backend.write_vector(own, np.random.default_rng(seed).uniform(0.5, 1.5, parameter.shape).astype(np.float32))
        elif isinstance(own, Composite):
            for index, (form, piece) in enumerate(own.pieces):
                backend.write_random_piece(piece, form, seed + index)
        else:
            backend.write_random(own, parameter.shape, seed)


def read_weights(
    plan: Plan,
    weights: Mapping[str, Any],
    backend: Backend,
    read: Callable[[list[Part]], Iterator[Chunks]],
    progress: Callable[[int, int], None],
) -> dict[str, str]:
    """Return a digest of each source. `progress` gets the bytes read so far, and their total."""
    transfers = [each for parameter in plan.parameters for each in _transfers(plan, parameter, weights, backend)]
    wanted = [_parts(plan, transfer.source) for transfer in transfers]
    parts = [part for own in wanted for part in own.values()]
    total = sum(len(rows) * math.prod(tensor.shape[1:]) * ELEMENT_BYTES[tensor.code] for tensor, rows in parts)
    arriving, digests, done = read(parts), {}, 0

    def next_part() -> Iterator[NDArray[Any]]:
        nonlocal done
        for chunk in next(arriving):
            yield chunk
            progress(done := done + chunk.nbytes, total)

    for (source, row, write), own in zip(transfers, wanted, strict=True):
        digest = xxhash.xxh3_64()
        if scheme := plan.schemes.get(source.tensor):
            arrays = Arrays(source.module, plan.tensors)
            arrays |= {suffix: np.concatenate([chunk.copy() for chunk in next_part()]) for suffix in own}
            write(row, packed := scheme.pack(arrays, source.shape[1], *source.kept))
            for array in packed:
                digest.update(scheme.code.value.encode() if array is None else array.data)
        else:
            columns = [slice(kept.start, kept.stop) for kept in source.kept[1:]]
            for chunk in next_part():
                bits = np.ascontiguousarray(chunk[:, *columns])
                write(row, RawArray(bits, DTYPE_OF_CODE[plan.tensors[source.tensor].code]))
                digest.update(bits.data)
                row += len(bits)
        digests[f"{source.tensor} {source.kept}"] = digest.hexdigest()
    return digests


def _transfers(plan: Plan, parameter: Parameter, weights: Mapping[str, Any], backend: Backend) -> Iterator[_Transfer]:
    own, targets = weights[parameter.name], list[tuple[Any, Callable[[int, Any], None]]]()
    if parameter.kind is Kind.VECTOR:
        targets.append((parameter.sources, lambda row, rows: backend.write_vector(own[row:], rows.to_float32())))
    elif isinstance(own, Composite):
        for (_, stack), (_, piece) in zip(pieces_of(parameter, plan.schemes), own.pieces, strict=True):
            targets += [
                (sources, functools.partial(backend.write_piece, piece, at)) for at, sources in enumerate(stack)
            ]
    else:
        targets.append((parameter.sources, functools.partial(backend.write_rows, own)))
    for sources, write in targets:
        row = 0
        for source in sources:
            yield _Transfer(source, row, write)
            row += len(source.kept[0])


def _parts(plan: Plan, source: Source) -> dict[str, Part]:
    if (scheme := plan.schemes.get(source.tensor)) is None:
        return {"": Part(plan.tensors[source.tensor], source.kept[0])}
    return {
        suffix: Part(plan.tensors[f"{source.module}.{suffix}"], scheme.rows_to_read(suffix, *source.kept))
        for suffix in scheme.tensors
    }
