"""Reads the weights. Tensors pass through a small buffer into the back end's layout, so they are held once."""

import functools
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ...common.host import usable_cores
from ..backends.composite import Composite, PackedRows
from ..backends.dtypes import FLOAT32, DType, RawArray
from ..backends.file_reader import FileRows
from ..backends.interface import Backend
from .headers import DTYPE_OF_CODE, ELEMENT_BYTES, checkpoint_fault
from .jobs import Progress, run_jobs
from .matching import MatchedTensors
from .parameters import HeadRows, Kind, Parameter, Source
from .quantized.on_load import convert_rows
from .quantized.scheme import Arrays, Scheme, dequantize
from .reading import Chunks, Read, Reader, TensorRows, joined, read_directly
from .submatrices import submatrices_of

_MOST_PACKING_THREADS = 4


class _Transfer(NamedTuple):
    source: Source
    first_row: int
    write: Callable[[int, Any], None]  # Given a first row, and plain or packed rows.
    at_once: bool = False  # All rows come in one call.


class _Target(NamedTuple):
    """A vector, a matrix, or one place in a stack of them. One thread writes it, in this order."""

    transfers: list[_Transfer]
    matrix: Any = None  # The back end's, if the transfers' rows fill it as they are.
    place: int = 0


def read_weights(
    matched: MatchedTensors,
    weights: Mapping[str, Any],
    backend: Backend,
    read: Reader,
    progress: Callable[[int, int], None],
) -> dict[str, str]:
    """Return a digest of each source. `progress` gets the bytes read so far, and their total."""
    targets = [own for parameter in matched.parameters for own in _targets(matched, parameter, weights, backend)]
    transfers = [transfer for own in targets for transfer in own.transfers]
    parts = [part for transfer in transfers for part in _parts(matched, transfer.source).values()]
    total = sum(len(rows) * math.prod(tensor.shape[1:]) * ELEMENT_BYTES[tensor.code] for tensor, rows in parts)
    # Packed and strided tensors are held whole on their way, so only a few of them may be on it.
    is_streamed = not any(map(matched.stored_scheme, matched.schemes)) and not any(
        part.tensor.strides for part in parts
    )
    if is_streamed and backend.file_reader and (threads := read.direct_threads(backend.file_reader.cores)):
        jobs = [functools.partial(_load_target, matched, backend, own) for own in targets]
        results = run_jobs(jobs, threads, lambda done: progress(done, total))
        digests = {source: digest for own in results for source, digest in own.items()}
    else:
        threads = min(usable_cores(), _MOST_PACKING_THREADS)
        digests = _load(matched, backend, read, transfers, lambda done: progress(done, total), threads)
    kind = " by rows" * bool(backend.file_reader)  # Ranks compare the digests that have the same name.
    return {f"{source.tensor} {source.kept}{kind}": digest for source, digest in digests.items()}


def _load_target(matched: MatchedTensors, backend: Backend, own: _Target, progress: Progress) -> dict[Source, str]:
    """On one of several threads. The back end reads by itself what it only has to rearrange."""
    sources = [transfer.source for transfer in own.transfers]
    rows = [] if own.matrix is None else [_rows_in_file(matched, source) for source in sources]
    if not all(rows) or len({each.dtype for each in rows if each}) != 1:
        return _load(matched, backend, read_directly, own.transfers, progress)
    assert backend.file_reader
    digests = backend.file_reader.read(own.matrix, own.place, list(filter(None, rows)), progress)
    return dict(zip(sources, digests, strict=True))


def _rows_in_file(matched: MatchedTensors, source: Source) -> FileRows | None:
    if source.tensor in matched.schemes or source.transposed or len(source.shape) != 2:
        return None
    tensor, (rows, columns) = matched.tensors[source.tensor], source.kept
    if tensor.interleaved_head or not (file := tensor.path.on_disk()):
        return None
    dtype = DTYPE_OF_CODE[tensor.code]
    row_bytes = source.shape[1] * dtype.size
    return FileRows(file, tensor.offset + rows.start * row_bytes, row_bytes, len(rows), columns.start, dtype)


def _load(
    matched: MatchedTensors,
    backend: Backend,
    read: Read,
    transfers: list[_Transfer],
    progress: Progress,
    packing_threads: int = 1,
) -> dict[Source, str]:
    wanted = [_parts(matched, transfer.source) for transfer in transfers]
    arriving, digests, done = read([part for own in wanted for part in own.values()]), dict[Source, str](), 0

    def next_part() -> Iterator[NDArray[Any]]:
        nonlocal done
        for chunk in next(arriving):
            yield chunk
            progress(done := done + chunk.nbytes)

    def write_packed(most_left: int) -> None:
        while len(packing) > most_left:
            (source, row, write, _), future = packing.popleft()
            rows, digests[source] = future.result()
            write(row, rows)

    # Repacking is slower than reading, so it has threads. Only this one may write: a GPU's stream is its own.
    packing: deque[tuple[_Transfer, Future[tuple[PackedRows, str]]]] = deque()
    with ThreadPoolExecutor(packing_threads) as pool:
        for transfer, own in zip(transfers, wanted, strict=True):
            source = transfer.source
            if scheme := matched.stored_scheme(source.tensor):
                arrays = Arrays(source.module, matched.tensors)
                arrays |= {suffix: joined(next_part()) for suffix in own}
                packing.append((transfer, pool.submit(_pack, scheme, arrays, source)))
                write_packed(packing_threads)
                continue
            dtype, scheme = DTYPE_OF_CODE[matched.tensors[source.tensor].code], matched.schemes.get(source.tensor)
            chunks = next_part()
            digests[source] = (
                _convert(transfer, chunks, dtype, scheme, backend)
                if scheme
                else _copy(transfer, chunks, dtype, backend)
            )
        write_packed(0)
    return digests


def read_values(matched: MatchedTensors, tensor: str, shape: tuple[int, ...], read: Read) -> NDArray[np.float32]:
    """One whole tensor, on the host and unquantized."""
    source = Source(tensor, shape, tuple(map(range, shape)))
    parts = _parts(matched, source)
    stored = {suffix: joined(chunks) for suffix, chunks in zip(parts, read(list(parts.values())), strict=True)}
    if (scheme := matched.stored_scheme(tensor)) is None:
        return RawArray(stored[""], DTYPE_OF_CODE[matched.tensors[tensor].code]).to_float32()
    arrays = Arrays(source.module, matched.tensors)
    arrays |= stored
    return dequantize(_pack(scheme, arrays, source)[0], scheme.packing(shape[1], range(shape[1])), shape[1])


def _copy(transfer: _Transfer, chunks: Chunks, dtype: DType, backend: Backend) -> str:
    source, row, write, at_once = transfer
    digest = backend.file_reader.new_digest() if backend.file_reader and len(source.shape) == 2 else xxhash.xxh3_64()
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
    """Codes and scales are hashed apart, so that the size of a chunk does not matter."""
    assert scheme.recipe
    (source, row, write, _), of_codes, of_scales = transfer, xxhash.xxh3_64(), xxhash.xxh3_64()
    for chunk in chunks:
        write(row, rows := convert_rows(RawArray(chunk, dtype), source, scheme, scheme.recipe, backend))
        of_codes.update(rows.codes.data)
        of_scales.update(rows.scales.data)
        row += len(chunk)
    return scheme.code.value + of_codes.hexdigest() + of_scales.hexdigest()


def _pack(scheme: Scheme, arrays: Arrays, source: Source) -> tuple[PackedRows, str]:
    rows, digest = scheme.pack(arrays, source.shape[1], *source.kept), xxhash.xxh3_64(scheme.code.value.encode())
    for array in rows:
        digest.update(b"" if array is None else array.data)
    return rows, digest.hexdigest()


def _targets(
    matched: MatchedTensors, parameter: Parameter, weights: Mapping[str, Any], backend: Backend
) -> Iterator[_Target]:
    def in_turn(sources: Sequence[Source], write: Callable[[int, Any], None]) -> list[_Transfer]:
        rows = itertools.accumulate((len(source.kept[0]) for source in sources), initial=0)
        transfers = (_Transfer(source, row, write) for source, row in zip(sources, rows, strict=False))
        return [each for each in transfers if not parameter.is_optional_scale or each.source.tensor in matched.tensors]

    own = weights[parameter.name]
    if parameter.head_rows:
        (source,), ((_, stack),) = parameter.sources, own.submatrices
        scheme = matched.schemes.get(source.tensor)
        cut = functools.partial(_write_heads, backend, stack, parameter.head_rows, source, scheme)
        yield _Target([_Transfer(source, 0, cut, at_once=True)])
    elif parameter.kind is Kind.VECTOR:
        yield _Target(in_turn(parameter.sources, functools.partial(_write_vector, backend, own, parameter)))
    elif isinstance(own, Composite):
        for (_, stack), (_, submatrix) in zip(submatrices_of(parameter, matched.schemes), own.submatrices, strict=True):
            for place, sources in enumerate(stack):
                yield _Target(
                    in_turn(sources, functools.partial(backend.write_submatrix, submatrix, place)), submatrix, place
                )
    else:
        yield _Target(in_turn(parameter.sources, functools.partial(backend.write_rows, own)), own)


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
