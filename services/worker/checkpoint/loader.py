"""Reads the weights. Tensors pass through a small buffer into the back end's layout, so they are held once."""

import functools
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ...common.host import usable_cores
from ..backends.composite import Composite, PackedRows
from ..backends.dtypes import FLOAT32, DType, RawArray
from ..backends.interface import Backend
from .headers import DTYPE_OF_CODE, ELEMENT_BYTES, checkpoint_fault
from .matching import MatchedTensors
from .parameters import HeadRows, Kind, Parameter, Source
from .quantized.on_load import convert_rows
from .quantized.scheme import Arrays, Scheme, dequantize
from .reading import Chunks, TensorRows, joined
from .submatrices import submatrices_of

_MOST_PACKING_THREADS = 4


class _Transfer(NamedTuple):
    source: Source
    first_row: int
    write: Callable[[int, Any], None]  # Given a first row, and plain or packed rows.
    at_once: bool = False  # All rows come in one call.


def allocate_weights(matched: MatchedTensors, backend: Backend) -> dict[str, Any]:
    """Room for each parameter, by name."""

    def allocate(parameter: Parameter) -> Any:
        gated = parameter.kind is Kind.GATED_MATRIX
        if parameter.kind is Kind.VECTOR:
            return backend.new_vector(np.full(parameter.shape, parameter.is_optional_scale, np.float32))
        if submatrices := tuple(
            (form, backend.new_submatrix(form)) for form, _ in submatrices_of(parameter, matched.schemes)
        ):
            return Composite(submatrices, parameter.shape[0], gated, parameter.kind is Kind.FLOAT_MATRIX)
        return backend.new_matrix(parameter.shape, gated)

    return {parameter.name: allocate(parameter) for parameter in matched.parameters}


def randomize_weights(matched: MatchedTensors, weights: Mapping[str, Any], backend: Backend) -> None:
    """The same every time, so that two workers agree."""
    for parameter in matched.parameters:
        seed, own = xxhash.xxh32_intdigest(repr(parameter.sources[0]).encode()), weights[parameter.name]
        if parameter.is_optional_scale:
            continue
        if parameter.kind is Kind.VECTOR:
            backend.write_vector(own, np.random.default_rng(seed).uniform(0.5, 1.5, parameter.shape).astype(np.float32))
        elif isinstance(own, Composite):
            for index, (form, submatrix) in enumerate(own.submatrices):
                backend.write_random_submatrix(submatrix, form, seed + index)
        else:
            backend.write_random(own, parameter.shape, seed)


def read_weights(
    matched: MatchedTensors,
    weights: Mapping[str, Any],
    backend: Backend,
    read: Callable[[list[TensorRows]], Iterator[Chunks]],
    progress: Callable[[int, int], None],
) -> dict[str, str]:
    """Return a digest of each source. `progress` gets the bytes read so far, and their total."""
    transfers = [each for parameter in matched.parameters for each in _transfers(matched, parameter, weights, backend)]
    wanted = [_parts(matched, transfer.source) for transfer in transfers]
    parts = [part for own in wanted for part in own.values()]
    total = sum(len(rows) * math.prod(tensor.shape[1:]) * ELEMENT_BYTES[tensor.code] for tensor, rows in parts)
    arriving, digests, done = read(parts), dict[Source, str](), 0

    def next_part() -> Iterator[NDArray[Any]]:
        nonlocal done
        for chunk in next(arriving):
            yield chunk
            progress(done := done + chunk.nbytes, total)

    def write_packed(most_left: int) -> None:
        while len(packing) > most_left:
            (source, row, write, _), future = packing.popleft()
            rows, digests[source] = future.result()
            write(row, rows)

    # Repacking is slower than reading, so it has threads. Only this one may write: a GPU's stream is its own.
    packing: deque[tuple[_Transfer, Future[tuple[PackedRows, str]]]] = deque()
    with ThreadPoolExecutor(threads := min(usable_cores(), _MOST_PACKING_THREADS)) as pool:
        for transfer, own in zip(transfers, wanted, strict=True):
            source = transfer.source
            if scheme := matched.stored_scheme(source.tensor):
                arrays = Arrays(source.module, matched.tensors)
                arrays |= {suffix: joined(next_part()) for suffix in own}
                packing.append((transfer, pool.submit(_pack, scheme, arrays, source)))
                write_packed(threads)
            else:
                dtype, wanted_as = (
                    DTYPE_OF_CODE[matched.tensors[source.tensor].code],
                    matched.schemes.get(source.tensor),
                )
                digests[source] = (
                    _convert(transfer, next_part(), dtype, wanted_as, backend)
                    if wanted_as
                    else _copy(transfer, next_part(), dtype)
                )
        write_packed(0)
    return {f"{source.tensor} {source.kept}": digest for source, digest in digests.items()}


def read_values(
    matched: MatchedTensors, tensor: str, shape: tuple[int, ...], read: Callable[[list[TensorRows]], Iterator[Chunks]]
) -> NDArray[np.float32]:
    """One whole tensor, on the host and unquantized."""
    source = Source(tensor, shape, tuple(map(range, shape)))
    parts = _parts(matched, source)
    stored = {suffix: joined(chunks) for suffix, chunks in zip(parts, read(list(parts.values())), strict=True)}
    if (scheme := matched.stored_scheme(tensor)) is None:
        return RawArray(stored[""], DTYPE_OF_CODE[matched.tensors[tensor].code]).to_float32()
    arrays = Arrays(source.module, matched.tensors)
    arrays |= stored
    return dequantize(_pack(scheme, arrays, source)[0], scheme.packing(shape[1], range(shape[1])), shape[1])


def _copy(transfer: _Transfer, chunks: Chunks, dtype: DType) -> str:
    (source, row, write, at_once), digest = transfer, xxhash.xxh3_64()
    columns = [slice(kept.start, kept.stop) for kept in source.kept[1:]]
    if at_once or source.transposed:
        whole = joined(chunks)
        chunks = iter([whole.T if source.transposed else whole])
    for chunk in chunks:
        rows = RawArray(np.ascontiguousarray(chunk[:, *columns].reshape(len(chunk), -1) if columns else chunk), dtype)
        if not columns and not np.isfinite(rows.to_float32()).all():  # Cheap for a vector, which every token meets.
            raise checkpoint_fault(f"{source.tensor} is damaged", "one of its values is not a finite number")
        write(row, rows)
        digest.update(rows.bits.data)
        row += len(chunk)
    return digest.hexdigest()


def _convert(transfer: _Transfer, chunks: Chunks, dtype: DType, scheme: Scheme, backend: Backend) -> str:
    assert scheme.recipe
    (source, row, write, _), digest = transfer, xxhash.xxh3_64(scheme.code.value.encode())
    for chunk in chunks:
        write(row, rows := convert_rows(RawArray(chunk, dtype), source, scheme, scheme.recipe, backend))
        _add_to_digest(digest, rows)
        row += len(chunk)
    return digest.hexdigest()


def _pack(scheme: Scheme, arrays: Arrays, source: Source) -> tuple[PackedRows, str]:
    rows, digest = scheme.pack(arrays, source.shape[1], *source.kept), xxhash.xxh3_64(scheme.code.value.encode())
    _add_to_digest(digest, rows)
    return rows, digest.hexdigest()


def _add_to_digest(digest: xxhash.xxh3_64, rows: PackedRows) -> None:
    for array in rows:
        digest.update(b"" if array is None else array.data)


def _transfers(
    matched: MatchedTensors, parameter: Parameter, weights: Mapping[str, Any], backend: Backend
) -> Iterator[_Transfer]:
    own, targets = weights[parameter.name], list[tuple[Any, Callable[[int, Any], None]]]()
    if parameter.head_rows:
        (source,), ((_, stack),) = parameter.sources, own.submatrices
        cut = functools.partial(
            _write_heads, backend, stack, parameter.head_rows, source, matched.schemes.get(source.tensor)
        )
        yield _Transfer(source, 0, cut, at_once=True)
    elif parameter.kind is Kind.VECTOR:
        targets.append((parameter.sources, functools.partial(_write_vector, backend, own, parameter)))
    elif isinstance(own, Composite):
        for (_, stack), (_, submatrix) in zip(submatrices_of(parameter, matched.schemes), own.submatrices, strict=True):
            targets += [
                (sources, functools.partial(backend.write_submatrix, submatrix, at)) for at, sources in enumerate(stack)
            ]
    else:
        targets.append((parameter.sources, functools.partial(backend.write_rows, own)))
    for sources, write in targets:
        row = 0
        for source in sources:
            if not parameter.is_optional_scale or source.tensor in matched.tensors:
                yield _Transfer(source, row, write)
            row += len(source.kept[0])


def _write_vector(backend: Backend, vector: Any, parameter: Parameter, row: int, rows: RawArray) -> None:
    values = rows.to_float32()
    if parameter.is_optional_scale and values.min() <= 0:
        raise checkpoint_fault(f"{parameter.name} is damaged", "it, or the scale that goes with it, is not above 0")
    backend.write_vector(vector[row:], values * np.float32(parameter.factor) + np.float32(parameter.offset))


def _write_heads(
    backend: Backend, stack: Any, own: HeadRows, source: Source, scheme: Scheme | None, row: int, rows: Any
) -> None:
    inputs = source.shape[1]
    values = dequantize(rows, scheme.packing(inputs, range(inputs)), inputs) if scheme else rows.to_float32()
    for head, matrix in enumerate(values.reshape(own.heads, -1, inputs)[:, own.kept.start : own.kept.stop]):
        bits = np.ascontiguousarray(matrix.T if own.transposed else matrix).view(np.int32)
        backend.write_submatrix(stack, head, 0, RawArray(bits, FLOAT32))


def _parts(matched: MatchedTensors, source: Source) -> dict[str, TensorRows]:
    if (scheme := matched.stored_scheme(source.tensor)) is None:
        return {"": TensorRows(matched.tensors[source.tensor], source.kept[0])}
    return {
        suffix: TensorRows(matched.tensors[f"{source.module}.{suffix}"], scheme.rows_to_read(suffix, *source.kept))
        for suffix in scheme.tensors
    }
