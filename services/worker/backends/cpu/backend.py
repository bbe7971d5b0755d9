from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from ....common.units import round_up
from ...engine.block_pool import BLOCK_SIZE
from ..composite import Composite, PackedRows, PieceForm, Router, WideNorm
from ..dtypes import FLOAT16, FLOAT32, DType, RawArray
from ..interface import Attention, Backend, CacheShape, Forward, StepLimits
from . import native
from .memory import Arena
from .recording import Buffer, Kernels, Recording

Floats = NDArray[np.float32]


class LayerCache(NamedTuple):
    address: int  # Of this layer's part of block 0.
    block_stride: int  # In elements.


class CpuBackend(Backend):
    """Ops only record themselves. Matrices and caches last as long as the back end."""

    def __init__(self, dtype: DType, instruction_set: str, library: Path, threads: int) -> None:
        self.dtype, self.cache_dtype = dtype, FLOAT32 if dtype is FLOAT32 else FLOAT16
        self.label = f"cpu ({instruction_set}, {threads} thread{'s' * (threads > 1)})"
        self.identity = f"cpu {instruction_set} {xxhash.xxh3_64_hexdigest(library.read_bytes())}"
        self.kernels = Kernels(native.open_library(library), threads)
        self._arena, self._threads = Arena(), threads

    def share_threads(self, other: Backend) -> None:
        assert isinstance(other, CpuBackend)
        self.kernels = other.kernels

    def new_kernels(self) -> Kernels:
        """The same library with threads of its own, for work beside the step loop."""
        return Kernels(self.kernels.library, self._threads)

    def new_matrix(self, shape: tuple[int, ...], gated: bool) -> native.Matrix:
        outputs, inputs = shape
        address = self._arena.allocate(round_up(outputs, native.PANEL) * inputs * self.dtype.size)
        flags = np.zeros(round_up(outputs, native.PANEL) // native.PANEL, np.uint8)  # See kernels/compact.h.
        matrix = native.Matrix(
            address, outputs, inputs, native.TYPE_CODES[self.dtype], gated, compact=flags.ctypes.data
        )
        matrix.kept_alive = flags
        return matrix

    def write_rows(self, matrix: native.Matrix, first_row: int, rows: RawArray) -> None:
        kernels, bits, code = self.kernels, rows.bits, native.TYPE_CODES[rows.dtype]
        kernels.library.write_matrix_rows(kernels.pool, matrix, first_row, len(bits), bits.ctypes.data, code)

    def new_piece(self, form: PieceForm) -> native.Matrix:
        packing, places = form.packing, form.places
        inputs, kind, group = (packing.inputs, packing.code, packing.group) if packing else (form.inputs, self.dtype, 0)
        one = form._replace(
            rows=round_up(form.rows, native.PANEL), experts=(), packing=packing and packing._replace(reordered=False)
        )
        size = round_up(one.size(self.dtype), 64)
        orders = np.empty((form.stack, inputs), np.int32) if packing and packing.reordered else None
        piece = native.Matrix(
            *(self._arena.allocate(form.stack * size), form.rows, inputs, native.TYPE_CODES[kind], form.gated, group),
            *(len(places), size, places.ctypes.data, None if orders is None else orders.ctypes.data),
        )
        piece.arrays = places, orders
        return piece

    def write_piece(self, piece: native.Matrix, place: int, first_row: int, rows: RawArray | PackedRows) -> None:
        one, kernels = native.Matrix.from_buffer_copy(piece), self.kernels
        one.data += place * piece.place_bytes
        if isinstance(rows, RawArray):
            return self.write_rows(one, first_row, rows)
        addresses = rows.codes.ctypes.data, rows.scales.ctypes.data
        kernels.library.write_packed_matrix_rows(kernels.pool, one, first_row, len(rows.codes), *addresses)
        if rows.order is not None:
            piece.arrays[1][place] = rows.order

    def new_vector(self, values: Floats) -> Floats:
        return np.ascontiguousarray(values, np.float32)

    def write_vector(self, vector: Floats, values: Floats) -> None:
        vector[: len(values)] = values

    def block_bytes(self, shape: CacheShape) -> int:
        # A block holds all layers, so that the cache fills from one end. It takes an odd number of heads' room, so
        # that one head's blocks do not all fall in the same sets of the processor's cache.
        return (shape.layers * shape.kv_heads | 1) * self._head_bytes(shape)

    def new_cache(self, shape: CacheShape, blocks: int) -> list[LayerCache]:
        block_bytes, layer_bytes = self.block_bytes(shape), shape.kv_heads * self._head_bytes(shape)
        start, stride = self._arena.allocate(blocks * block_bytes), block_bytes // self.cache_dtype.size
        return [LayerCache(start + layer * layer_bytes, stride) for layer in range(shape.layers)]

    def new_runner(self, forward: Forward, caches: Sequence[LayerCache], limits: StepLimits) -> Recording:
        recording = Recording(self.kernels, self._arena, limits, self.role)
        logits = forward(recording, caches)
        if self.role.samples:
            recording.record_sampling(logits)
        return recording

    def new_rows(self, batch: Recording, width: int, sampled_only: bool = False) -> Buffer:
        return batch.new_buffer(width, sampled_only)

    def between_ranks(self, exchange: Callable[..., None], *operands: Buffer) -> None:
        operands[0].recording.record_call(exchange, operands)

    def embed(self, table: native.Matrix, batch: Recording, first_token: int = 0) -> Buffer:
        out = batch.new_buffer(table.inputs)
        batch.forward.record("embed", out.rows, table, batch.batch, first_token)
        return out

    def add_norm(self, residual: Buffer, x: Buffer | None, weight: Floats, eps: float) -> Buffer:
        out = residual.recording.new_buffer(residual.rows.width)
        residual.recording.forward.record("add_norm", out.rows, residual.rows, x and x.rows, weight, eps)
        return out

    def linear(self, x: Buffer, matrix: native.Matrix, bias: Floats | None) -> Buffer:
        out = x.recording.new_buffer(matrix.outputs // 2 if matrix.gated else matrix.outputs, x.sampled_only)
        x.recording.forward.record("linear", out.rows, x.rows, matrix, bias, None)
        return out

    gated_linear = linear  # The matrix's layout says which it is.

    def mixed_linear(
        self, x: Buffer, matrix: Composite, bias: Floats | None, routes: native.Routes | None = None
    ) -> Buffer:
        batch, times = x.recording, routes.chosen if routes else 1
        out, by_token = batch.new_buffer(matrix.width, x.sampled_only, times), bool(routes) and not x.by_pair
        for form, piece in matrix.pieces:
            own = x
            if by_token or piece.orders:
                own = batch.new_buffer(piece.inputs, x.sampled_only, times)
                batch.forward.record("arrange", own.rows, x.rows, piece, routes, by_token)
            target = native.Rows.from_buffer_copy(out.rows)
            target.data, target.width = target.data + 4 * form.column, form.outputs
            batch.forward.record(
                "linear", target, own.rows, piece, None if bias is None else bias[form.column :], routes
            )
        if matrix.gates_later:
            products, out = out, batch.new_buffer(matrix.rows // 2, x.sampled_only, times)
            batch.forward.record("gate", out.rows, products.rows)
        out.by_pair = bool(routes)
        return out

    def route(self, logits: Buffer, bias: Floats | None, router: Router, batch: Recording) -> native.Routes:
        batch.forward.record("route", routes := batch.new_routes(router), logits.rows, bias)
        return routes

    def combine(self, x: Buffer, routes: native.Routes) -> Buffer:
        out = x.recording.new_buffer(x.rows.width)
        x.recording.forward.record("combine", out.rows, x.rows, routes)
        return out

    def sum_squares(self, qkv: Buffer, norm: WideNorm) -> Buffer:
        out = qkv.recording.new_buffer(2)
        qkv.recording.forward.record("sum_squares", out.rows, qkv.rows, native.WideNorm(None, *norm[1:]))
        return out

    def normalize(self, qkv: Buffer, squares: Buffer, norm: WideNorm) -> None:
        described = native.WideNorm(norm.weight.ctypes.data, *norm[1:])
        described.kept_alive = norm.weight
        qkv.recording.forward.record("normalize", qkv.rows, squares.rows, described)

    def rotate_and_store(self, qkv: Buffer, attention: Attention, cache: LayerCache, batch: Recording) -> None:
        batch.forward.record("rotate_and_store", qkv.rows, self.describe_attention(attention, cache), batch.batch)

    def attend(self, qkv: Buffer, attention: Attention, cache: LayerCache, batch: Recording) -> Buffer:
        out = batch.new_buffer(attention.heads * attention.head_size)
        batch.forward.record("attend", out.rows, qkv.rows, self.describe_attention(attention, cache), batch.batch)
        return out

    def logits(self, x: Buffer, matrix: native.Matrix | Composite, batch: Recording) -> Buffer:
        picked = batch.new_buffer(x.rows.width, sampled_only=True)
        batch.forward.record("pick_sampled", picked.rows, x.rows, batch.batch)
        return (
            self.mixed_linear(picked, matrix, None)
            if isinstance(matrix, Composite)
            else self.linear(picked, matrix, None)
        )

    def _head_bytes(self, shape: CacheShape) -> int:
        return BLOCK_SIZE * (shape.head_size + round_up(shape.head_size, native.PANEL)) * self.cache_dtype.size

    def describe_attention(self, layer: Attention, cache: LayerCache) -> native.Attention:
        arrays = (np.array(layer.head_starts, np.int32), layer.rotary_table, layer.q_norm, layer.k_norm)
        described = native.Attention(
            *(None if array is None else array.ctypes.data for array in arrays),
            *cache,
            native.TYPE_CODES[self.cache_dtype],
            layer.kv_heads,
            layer.head_size,
            layer.rotary_size,
            layer.window,
            layer.norm_eps,
        )
        described.kept_alive = arrays
        return described
