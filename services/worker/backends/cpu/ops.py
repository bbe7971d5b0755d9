"""Each op as calls of the C++ kernels. They go to the recorder of their input, which decides when they run."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...cache.spec import STATE_UNIT
from ..adapters import AdaptedRows, AdapterStack
from ..composite import Code, Composite, Router, WideNorm
from ..dtypes import DType
from ..encoders import EncoderAttention, PoolingType
from ..gating import SILU, Gating
from ..ops import Activation, AttentionParams, Ops
from ..recurrence import Convolution, GatedNorm, Recurrence
from . import native
from .recording import Buffer, Recording

Floats = NDArray[np.float32]


class CpuCache(NamedTuple):
    """One layer's."""

    address: int  # Of its part of block 0.
    block_stride: int  # In elements.
    dtype: DType | Code
    group: int
    state_floats: int = 0  # In each block.


class CpuOps(Ops):
    dtype: DType  # Of the matrices.

    def new_vector(self, values: Floats) -> Floats:
        return np.ascontiguousarray(values, np.float32)

    def new_rows(self, batch: Recording, width: int, sampled_only: bool = False) -> Buffer:
        return batch.new_buffer(width, sampled_only)

    def between_ranks(self, exchange: Callable[..., None], *operands: Buffer) -> None:
        operands[0].recorder.record_call(exchange, operands)

    def embed(
        self,
        table: native.Matrix | Composite,
        batch: Recording,
        first_token: int = 0,
        scale: float = 1.0,
        stand_in: int = -1,
    ) -> Buffer:
        own = table.submatrices[0][1] if isinstance(table, Composite) else table
        out = batch.new_buffer(own.inputs)
        batch.record("embed", out.rows, own, batch.batch, first_token, scale, stand_in)
        return out

    def feature_columns(self, batch: Recording, first_column: int, width: int) -> Buffer:
        out = batch.new_buffer(width)
        batch.record("feature_columns", out.rows, batch.batch, first_column)
        return out

    def add_columns(self, residual: Buffer, wide: Buffer, first_column: int) -> None:
        residual.recorder.record("add", residual.rows, _columns(wide, first_column, residual.rows.width), None)

    def add_norm(self, residual: Buffer, x: Buffer | None, weight: Floats, eps: float) -> Buffer:
        out = residual.recorder.new_buffer(residual.rows.width)
        residual.recorder.record("add_norm", out.rows, residual.rows, x and x.rows, weight, eps)
        return out

    def norm(self, x: Buffer, weight: Floats, bias: Floats | None, eps: float) -> Buffer:
        out = x.recorder.new_buffer(x.rows.width, x.sampled_only)
        x.recorder.record("norm", out.rows, x.rows, weight, bias, eps)
        return out

    def rms_norm(self, x: Buffer, weight: Floats, eps: float) -> Buffer:
        out = x.recorder.new_buffer(x.rows.width)
        x.recorder.record("norm_runs", out.rows, x.rows, weight, len(weight), eps)
        return out

    def narrow(self, residual: Buffer) -> Buffer:
        return residual

    def add(self, total: Buffer, x: Buffer, factor: Floats | None = None) -> None:
        total.recorder.record("add", total.rows, x.rows, factor)

    def scale(self, x: Buffer, factor: float) -> None:
        x.recorder.record("scale", x.rows, factor)

    def soft_cap(self, logits: Buffer, cap: float) -> None:
        logits.recorder.record("soft_cap", logits.rows, cap)

    def gate(self, gates: Buffer, gated: Buffer, first_column: int, gating: Gating) -> None:
        own = _columns(gated, first_column, gates.rows.width)
        gates.recorder.record("gate", gates.rows, gates.rows, own, native.Gating(*gating))

    def activate(self, x: Buffer, kind: Activation, times: Buffer | None = None) -> Buffer:
        x.recorder.record("activate", x.rows, times and times.rows, kind)
        return x

    def square_relu(self, x: Buffer) -> None:
        x.recorder.record("square_relu", x.rows)

    def multiply_by_sigmoid(self, x: Buffer, gates: Buffer) -> None:
        x.recorder.record("multiply_by_sigmoid", x.rows, gates.rows)

    def linear(self, x: Buffer, matrix: native.Matrix, bias: Floats | None, gating: Gating = SILU) -> Buffer:
        width = matrix.outputs // 2 if matrix.gated == native.APPLIED_GATES else matrix.outputs
        out = x.recorder.new_buffer(width, x.sampled_only)
        x.recorder.record("linear", out.rows, x.rows, matrix, bias, None, native.Gating(*gating), 0)
        return out

    gated_linear = linear  # The matrix's layout says which it is.

    def mixed_linear(
        self,
        x: Buffer,
        matrix: Composite,
        bias: Floats | None,
        routes: native.Routes | None = None,
        gating: Gating = SILU,
    ) -> Buffer:
        batch, times = x.recorder, routes.chosen if routes else 1
        out, by_token = batch.new_buffer(matrix.width, x.sampled_only, times), bool(routes) and not x.by_pair
        for form, submatrix in matrix.submatrices:
            own = x
            if by_token or submatrix.orders:
                own = batch.new_buffer(submatrix.inputs, x.sampled_only, times)
                batch.record("arrange", own.rows, x.rows, submatrix, routes, by_token)
            target, own_bias = _columns(out, form.column, form.outputs), None if bias is None else bias[form.column :]
            batch.record("linear", target, own.rows, submatrix, own_bias, routes, native.Gating(*gating), matrix.rows)
        if matrix.gates_later:
            out = self.gate_halves(out, gating)
        out.by_pair = bool(routes)
        return out

    def per_head_linear(self, x: Buffer, matrices: Composite, width: int) -> Buffer:
        ((form, stack),) = matrices.submatrices
        out = x.recorder.new_buffer(form.stack * width)
        x.recorder.record("per_head_linear", out.rows, x.rows, stack)
        return out

    def route(
        self, logits: Buffer, bias: Floats | None, router: Router, batch: Recording, scales: Floats | None = None
    ) -> native.Routes:
        batch.record("route", routes := batch.new_routes(router), logits.rows, bias, scales)
        return routes

    def combine(self, x: Buffer, routes: native.Routes, shared: Buffer | None = None) -> Buffer:
        out = x.recorder.new_buffer(x.rows.width)
        x.recorder.record("combine", out.rows, x.rows, routes, shared and shared.rows)
        return out

    def sum_squares(self, qkv: Buffer, norm: WideNorm) -> Buffer:
        out = qkv.recorder.new_buffer(2)
        qkv.recorder.record("sum_squares", out.rows, qkv.rows, native.WideNorm(None, *norm[1:]))
        return out

    def normalize(self, qkv: Buffer, squares: Buffer, norm: WideNorm) -> None:
        described = native.WideNorm(norm.weight.ctypes.data, *norm[1:])
        described.kept_alive = norm.weight
        qkv.recorder.record("normalize", qkv.rows, squares.rows, described)

    def rotate_and_store(self, qkv: Buffer, attention: AttentionParams, cache: CpuCache, batch: Recording) -> None:
        batch.record("rotate_and_store", qkv.rows, describe_attention(attention, cache, batch), batch.batch)

    def store_latents(
        self,
        queries: Buffer,
        unfolded: Buffer,
        latents: Buffer,
        attention: AttentionParams,
        cache: CpuCache,
        batch: Recording,
    ) -> None:
        described = describe_attention(attention, cache, batch)
        batch.record("store_latents", queries.rows, unfolded.rows, latents.rows, described, batch.batch)

    def attend(self, qkv: Buffer, attention: AttentionParams, cache: CpuCache, batch: Recording) -> Buffer:
        out = batch.new_buffer(attention.heads * attention.value_size)
        batch.record("attend", out.rows, qkv.rows, describe_attention(attention, cache, batch), batch.batch)
        return out

    def attend_all(self, queries: Buffer, keys: Buffer, values: Buffer, heads: int) -> Buffer:
        out = queries.recorder.new_buffer(queries.rows.width)
        queries.recorder.record("attend_all", out.rows, queries.rows, keys.rows, values.rows, heads)
        return out

    def convolve(self, x: Buffer, convolution: Convolution, cache: CpuCache, batch: Recording) -> Buffer:
        out = batch.new_buffer(convolution.channels)
        own = _describe(native.Convolution, convolution, channels=convolution.channels, taps=convolution.taps)
        batch.record("convolve", out.rows, x.rows, own, _describe_states(cache, batch), batch.batch)
        return out

    def recur(self, qkv: Buffer, gates: Buffer, recurrence: Recurrence, cache: CpuCache, batch: Recording) -> Buffer:
        out, own = batch.new_buffer(recurrence.heads * recurrence.value_size), _describe(native.Recurrence, recurrence)
        batch.record("recur", out.rows, qkv.rows, gates.rows, own, _describe_states(cache, batch), batch.batch)
        return out

    def gated_norm(self, x: Buffer, gates: Buffer, norm: GatedNorm) -> None:
        x.recorder.record("gated_norm", x.rows, gates.rows, _describe(native.GatedNorm, norm, weights=len(norm.weight)))

    def previous_rows(self, x: Buffer, ring: Floats, batch: Recording) -> Buffer:
        out = batch.new_buffer(x.rows.width)
        batch.record("previous_rows", out.rows, x.rows, ring, ring.shape[1], batch.batch)
        return out

    def keep_rows(self, x: Buffer, ring: Floats, batch: Recording) -> None:
        batch.record("keep_rows", x.rows, ring, ring.shape[1], batch.batch)

    def logits(self, x: Buffer, matrix: native.Matrix | Composite, batch: Recording) -> Buffer:
        picked = batch.new_buffer(x.rows.width, sampled_only=True)
        batch.record("pick_sampled", picked.rows, x.rows, batch.batch)
        return (
            self.mixed_linear(picked, matrix, None)
            if isinstance(matrix, Composite)
            else self.linear(picked, matrix, None)
        )

    def add_positions(self, residual: Buffer, positions: Floats, segments: Floats | None, batch: Recording) -> None:
        count = 0 if segments is None else len(segments)
        batch.record("add_positions", residual.rows, positions, segments, count, batch.batch)

    def add_layer_norm(
        self, residual: Buffer, x: Buffer | None, weight: Floats, bias: Floats | None, eps: float, replaces: bool
    ) -> Buffer:
        out = residual if replaces else residual.recorder.new_buffer(residual.rows.width, residual.sampled_only)
        residual.recorder.record("add_layer_norm", out.rows, residual.rows, x and x.rows, weight, bias, eps)
        return out

    def rotate(self, qkv: Buffer, attention: EncoderAttention, rotary_table: Floats, batch: Recording) -> None:
        batch.record("rotate", qkv.rows, _describe(native.EncoderAttention, attention), rotary_table, batch.batch)

    def attend_within(self, qkv: Buffer, attention: EncoderAttention, batch: Recording) -> Buffer:
        out = batch.new_buffer(attention.heads * attention.head_size)
        batch.record("attend_within", out.rows, qkv.rows, _describe(native.EncoderAttention, attention), batch.batch)
        return out

    def pool(self, x: Buffer, kind: PoolingType, batch: Recording) -> Buffer:
        out = batch.new_buffer(x.rows.width, sampled_only=True)
        batch.record("pool", out.rows, x.rows, kind, batch.batch)
        return out

    def ungated(self, matrix: native.Matrix | Composite) -> native.Matrix | Composite:
        if isinstance(matrix, Composite):
            return matrix.ungated(self.ungated)
        view = native.Matrix.from_buffer_copy(matrix)
        view.gated, view.kept_alive = matrix.gated and native.SEPARATE_GATES, matrix
        return view

    def gate_halves(self, halves: Buffer, gating: Gating) -> Buffer:
        out = halves.recorder.new_buffer(half := halves.rows.width // 2, halves.sampled_only, halves.rows.times)
        halves.recorder.record("gate", out.rows, halves.rows, _columns(halves, half, half), native.Gating(*gating))
        return out

    def adapt(self, y: Buffer, x: Buffer | None, stack: AdapterStack, rows: AdaptedRows, batch: Recording) -> None:
        batch.record("adapt", y.rows, x and x.rows, self._describe_stack(stack, stack.inputs), rows, batch.batch)

    def adapt_embedding(self, y: Buffer, stack: AdapterStack, batch: Recording, tokens: range, scale: float) -> None:
        described = self._describe_stack(stack, len(tokens))
        batch.record("adapt_embedding", y.rows, described, batch.batch, tokens.start, scale)

    def _describe_stack(self, stack: AdapterStack, inputs: int) -> native.AdapterStack:
        arrays = {name: each.ctypes.data for name, each in vars(stack).items() if isinstance(each, np.ndarray)}
        sizes = {"part_count": len(stack.starts) - 1, "modules": stack.contents.shape[1], "rank": stack.rank}
        described = native.AdapterStack(
            **arrays, **sizes, type=native.TYPE_CODES[self.dtype], inputs=inputs, outputs=stack.starts[-1]
        )
        described.kept_alive = stack
        return described


def describe_attention(layer: AttentionParams, cache: CpuCache, batch: Recording) -> native.Attention:
    vectors = ("rotary_table", "q_norm", "k_norm", "sinks", "query_scales", "cache_scales", "rotary_axes")
    arrays = {name: getattr(layer, name) for name in vectors} | {"head_starts": np.array(layer.head_starts, np.int32)}
    described = native.Attention(
        **{name: array.ctypes.data for name, array in arrays.items() if array is not None},
        cache=cache.address,
        block_stride=cache.block_stride,
        cache_type=native.TYPE_CODES[cache.dtype],
        kv_heads=layer.kv_heads,
        head_size=layer.head_size,
        rotary_size=layer.rotary_size,
        window=layer.kernel_window,
        norm_eps=layer.norm_eps,
        scale=layer.scale or float(1 / np.sqrt(np.float32(layer.head_size))),
        blocks_offset=batch.layout.blocks_of(cache.group) - batch.layout.blocks,
        pair_distance=layer.second_half,
        norms_values=layer.norms_values,
        stores=layer.stores,
        latent_size=layer.latent_size,
        is_interleaved=layer.is_interleaved,
        sees_whole_images=layer.sees_whole_images,
    )
    described.kept_alive = arrays
    return described


def _describe(kind: Any, params: object, **more: int) -> Any:
    """The struct with the same fields."""
    fields = {name: each.ctypes.data if isinstance(each, np.ndarray) else each for name, each in vars(params).items()}
    described = kind(**fields, **more)
    described.kept_alive = params
    return described


def _describe_states(cache: CpuCache, batch: Recording) -> native.States:
    layout, units = batch.layout, cache.state_floats // STATE_UNIT
    return native.States(cache.address, cache.block_stride, layout.state_blocks, units, layout.states)


def _columns(x: Buffer, first: int, width: int) -> native.Rows:
    rows = native.Rows.from_buffer_copy(x.rows)
    rows.data, rows.width = rows.data + 4 * first, width
    return rows
