import ctypes
import math
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from ....common.lifecycle.heartbeat import Heart
from ....common.units import ceil_div, round_up
from ...cache.spec import BLOCK_SIZE, STATE_UNIT, CacheSpec
from ..cache_layout import spans_in_block
from ..composite import Code, PackedRows, SubmatrixForm
from ..dtypes import FLOAT16, FLOAT32, DType, RawArray
from ..interface import Backend, Forward, StepLimits
from ..quantizing import LEAST_SCALE, Quantized, Recipe
from . import native
from .block_mover import CpuBlockMover
from .eager import CpuEagerRunner
from .file_reader import CpuFileReader
from .memory import Arena
from .ops import CpuCache, CpuOps
from .peer_sum import CpuPeerSum
from .recording import Kernels, Recording

Floats = NDArray[np.float32]


class CpuBackend(CpuOps, Backend):
    """Matrices and caches last as long as the back end."""

    def __init__(
        self, dtype: DType, instruction_set: str, library: Path, threads: int, rounds_inputs: bool = False
    ) -> None:
        """If it `rounds_inputs`, bfloat16 matrices multiply as kernels/bfloat_dot.h describes."""
        self._rounds_inputs = rounds_inputs
        instruction_set += " in bfloat16" * self._rounds_inputs
        self.dtype, self.cache_dtype = dtype, FLOAT32 if dtype is FLOAT32 else FLOAT16
        self.label = f"cpu ({instruction_set}, {threads} thread{'s' * (threads > 1)})"
        self.identity = f"cpu {instruction_set} {xxhash.xxh3_64_hexdigest(library.read_bytes())}"
        self.kernels = Kernels(native.open_library(library), threads)
        self._arena, self._threads = Arena(), threads
        self.file_reader = CpuFileReader(self.kernels.library, threads)
        self._owner, self._inline = threading.get_ident(), Kernels(self.kernels.library, 1)

    def share_threads(self, other: Backend) -> None:
        assert isinstance(other, CpuBackend)
        self.kernels = other.kernels

    def new_peer_sum(self, rank: int, ranks: int, heart: Heart) -> CpuPeerSum:
        return CpuPeerSum(self.kernels, rank, ranks, heart)

    def new_matrix(self, shape: tuple[int, ...], gated: bool) -> native.Matrix:
        outputs, inputs = shape
        address = self._arena.allocate(round_up(outputs, native.PANEL) * inputs * self.dtype.size)
        flags = np.zeros(round_up(outputs, native.PANEL) // native.PANEL, np.uint8)  # See kernels/compact.h.
        matrix = native.Matrix(
            address, outputs, inputs, native.TYPE_CODES[self.dtype], gated, compact=flags.ctypes.data
        )
        matrix.kept_alive, matrix.rounds_inputs = flags, self._rounds_inputs
        return matrix

    def write_rows(self, matrix: native.Matrix, first_row: int, rows: RawArray) -> None:
        kernels, bits, code = self._writer, rows.bits, native.TYPE_CODES[rows.dtype]
        kernels.library.write_matrix_rows(kernels.pool, matrix, first_row, len(bits), bits.ctypes.data, code)

    def new_submatrix(self, form: SubmatrixForm) -> native.Matrix:
        packing, places = form.packing, form.places
        inputs, kind, group = (packing.inputs, packing.code, packing.group) if packing else (form.inputs, self.dtype, 0)
        code = native.SHORT_INT4 if packing and packing.short_scales else native.TYPE_CODES[kind]
        one = form._replace(
            rows=round_up(form.rows, native.PANEL), experts=(), packing=packing and packing._replace(reordered=False)
        )
        size = round_up(one.size(self.dtype), 64)
        orders = np.empty((form.stack, inputs), np.int32) if packing and packing.reordered else None
        submatrix = native.Matrix(
            *(self._arena.allocate(form.stack * size), form.rows, inputs, code, form.gated, group),
            *(len(places), size, places.ctypes.data, None if orders is None else orders.ctypes.data),
        )
        submatrix.arrays, submatrix.rounds_inputs = (places, orders), self._rounds_inputs
        return submatrix

    def write_submatrix(
        self, submatrix: native.Matrix, place: int, first_row: int, rows: RawArray | PackedRows
    ) -> None:
        one, kernels = native.Matrix.from_buffer_copy(submatrix), self._writer
        one.data += place * submatrix.place_bytes
        if isinstance(rows, RawArray):
            return self.write_rows(one, first_row, rows)
        addresses = rows.codes.ctypes.data, rows.scales.ctypes.data
        kernels.library.write_packed_matrix_rows(kernels.pool, one, first_row, len(rows.codes), *addresses)
        if rows.order is not None:
            submatrix.arrays[1][place] = rows.order

    def quantize(self, rows: RawArray, recipe: Recipe) -> Quantized:
        (count, inputs), code = rows.bits.shape, recipe.code
        group = recipe.group or inputs
        own = native.Recipe(native.TYPE_CODES[code], group, recipe.scale_bits, LEAST_SCALE, recipe.factors)
        codes = np.empty((count, inputs * code.bits // 8), np.uint8)
        result = Quantized(codes, *(np.empty((count, inputs // group), kind) for kind in (np.float32, np.uint8)))
        given = rows.bits.ctypes.data, native.TYPE_CODES[rows.dtype], count, inputs
        self.kernels.library.quantize_matrix_rows(
            self._writer.pool, own, *given, *(each.ctypes.data for each in result)
        )
        return result

    def write_vector(self, vector: Floats, values: Floats) -> None:
        vector[: len(values)] = values

    def new_elements(self, shape: tuple[int, ...], is_summed_down: bool = False) -> NDArray[Any]:
        size = math.prod(shape) * self.dtype.size
        memory = (ctypes.c_char * size).from_address(self._arena.allocate(size))
        return np.frombuffer(memoryview(memory), self.dtype.bits).reshape(shape)

    def write_slice(self, target: NDArray[Any], values: RawArray) -> None:
        target[...] = values.bits.view(target.dtype)

    def block_bytes(self, specs: Sequence[CacheSpec]) -> int:
        # A block is contiguous, so that the cache fills from one end. It takes an odd number of heads' room, so that
        # one head's blocks do not all fall in the same sets of the processor's cache.
        head_bytes = min((self._head_bytes(spec) for spec in specs if spec.kv_heads), default=4 * STATE_UNIT)
        return (ceil_div(max((span.stop for span in self._spans(specs)), default=0), head_bytes) | 1) * head_bytes

    def new_cache(self, specs: Sequence[CacheSpec], blocks: int) -> list[CpuCache]:
        start = self._arena.allocate(blocks * (block_bytes := self.block_bytes(specs)))

        def cache_of(spec: CacheSpec, span: range) -> CpuCache:
            if spec.state_floats:
                return CpuCache(start + span.start, block_bytes // 4, FLOAT32, spec.group, spec.block_shape[0])
            dtype = Code.FLOAT8 if spec.is_fp8 else self.cache_dtype
            return CpuCache(start + span.start, block_bytes // self._element_bytes(spec), dtype, spec.group)

        return list(map(cache_of, specs, self._spans(specs)))

    def new_mover(self, specs: Sequence[CacheSpec], caches: Sequence[CpuCache]) -> CpuBlockMover:
        return CpuBlockMover(caches[0].address, self.block_bytes(specs)) if caches else CpuBlockMover(0, 0)

    def new_runner(self, forward: Forward, caches: Sequence[CpuCache], limits: StepLimits) -> Recording:
        recording = Recording(self.kernels, self._arena, limits, self.role)
        for has_adapters in range(1 + limits.has_adapters):
            recording.has_adapters = bool(has_adapters)
            logits = forward(recording, caches)
            if self.role.samples:
                recording.record_sampling(logits)
        return recording

    def new_eager_runner(self) -> CpuEagerRunner:
        return CpuEagerRunner(self, Kernels(self.kernels.library, self._threads))

    @property
    def _writer(self) -> Kernels:
        """A pool of several threads takes one caller at a time."""
        return self.kernels if threading.get_ident() == self._owner else self._inline

    def _element_bytes(self, spec: CacheSpec) -> int:
        return 1 if spec.is_fp8 else self.cache_dtype.size

    def _head_bytes(self, spec: CacheSpec) -> int:
        values = 0 if spec.is_latent else round_up(spec.head_size, native.PANEL)
        return BLOCK_SIZE * (spec.head_size + values) * self._element_bytes(spec)

    def _spans(self, specs: Sequence[CacheSpec]) -> list[range]:
        return spans_in_block(specs, lambda spec: spec.kv_heads * self._head_bytes(spec) or spec.block_bytes())
