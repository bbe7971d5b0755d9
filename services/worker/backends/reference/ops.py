"""Every op in plain torch. Matrices are [outputs, inputs]."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ..adapters import AdaptedRows, AdapterStack
from ..composite import Composite, Router, WideNorm
from ..encoders import EncoderAttention, PoolingType
from ..gating import SILU, Gating
from ..ops import Activation, AttentionParams, Ops
from ..recurrence import Convolution, GatedNorm, Recurrence
from ..slot_table import SECOND_SEGMENT
from . import adapters, encoders
from . import attention as paged
from . import recurrence as recurrent
from .attention import rms_norm
from .cache import TorchCache
from .device import Device
from .runner import TorchBatch
from .submatrices import Routes, multiply

_WIDENED_AT_ONCE = 1 << 18  # Elements. A matrix is widened in chunks that stay in the processor's cache.
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    Activation.SILU: functional.silu,
    Activation.GELU: functional.gelu,
    Activation.GELU_TANH: functools.partial(functional.gelu, approximate="tanh"),
    Activation.TANH: torch.tanh,
    Activation.RELU: torch.relu,
}


class TorchOps(Ops):
    """Products and attention are in `activation_type`. The residual stream is float32."""

    def __init__(self, device: Device, activation_type: torch.dtype) -> None:
        self.device, self.activation_type = device, activation_type

    def new_vector(self, values: NDArray[np.float32]) -> Tensor:
        return torch.from_numpy(values).to(self.device.place)

    def new_rows(self, batch: TorchBatch, width: int, sampled_only: bool = False) -> Tensor:
        return batch.table.new_empty(
            (len(batch.sampled_rows if sampled_only else batch.slots), width), dtype=torch.float32
        )

    def embed(
        self, table: Tensor | Composite, batch: TorchBatch, first_token: int = 0, scale: float = 1.0, stand_in: int = -1
    ) -> Tensor:
        rows = batch.tokens() - first_token
        for row, values in batch.features if stand_in >= 0 else ():
            rows[row : row + len(values)] = stand_in - first_token
        held = rows.clamp(0, (table.rows if isinstance(table, Composite) else len(table)) - 1)
        found = table.submatrices[0][1].matrix(0, held) if isinstance(table, Composite) else table[held].float()
        embeddings = found.masked_fill_((held != rows)[:, None], 0).mul_(scale)
        return embeddings if stand_in >= 0 else batch.with_features(embeddings, self.device)

    def feature_columns(self, batch: TorchBatch, first_column: int, width: int) -> Tensor:
        return batch.with_features(self.new_rows(batch, width).zero_(), self.device, first_column)

    def add_columns(self, residual: Tensor, wide: Tensor, first_column: int) -> None:
        residual += wide.narrow(1, first_column, residual.shape[1])

    def add_norm(self, residual: Tensor, x: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        if x is not None:
            residual += x
        return rms_norm(residual, weight, eps).to(self.activation_type)

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        if bias is None:
            return rms_norm(x, weight, eps)
        return functional.layer_norm(x.float(), x.shape[1:], weight, bias, eps)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rms_norm(x.view(-1, len(weight)), weight, eps).to(x.dtype).view(x.shape)

    def narrow(self, residual: Tensor) -> Tensor:
        return residual.to(self.activation_type)

    def add(self, total: Tensor, x: Tensor, factor: Tensor | None = None) -> None:
        total += x
        if factor is not None:
            total *= factor

    def scale(self, x: Tensor, factor: float) -> None:
        x *= factor

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        logits.div_(cap).tanh_().mul_(cap)

    def gate(self, gates: Tensor, gated: Tensor, first_column: int, gating: Gating) -> None:
        gates.copy_(_gate(torch.cat([gates.float(), gated.narrow(1, first_column, gates.shape[1])], dim=1), gating))

    def activate(self, x: Tensor, kind: Activation, times: Tensor | None = None) -> Tensor:
        x = _ACTIVATIONS[kind](x)
        return x if times is None else x * times

    def square_relu(self, x: Tensor) -> None:
        x.relu_().square_()

    def multiply_by_sigmoid(self, x: Tensor, gates: Tensor) -> None:
        x *= gates.float().sigmoid()

    def linear(self, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        self.device.progress += 1
        return _project(x, matrix, bias, x.dtype)

    def gated_linear(self, x: Tensor, matrix: Tensor, bias: Tensor | None, gating: Gating = SILU) -> Tensor:
        return _gate(_project(x, matrix, bias, x.dtype).float(), gating).to(x.dtype)

    def mixed_linear(
        self, x: Tensor, matrix: Composite, bias: Tensor | None, routes: Routes | None = None, gating: Gating = SILU
    ) -> Tensor:
        self.device.progress += 1
        y = multiply(x, matrix, routes)
        if bias is not None:
            y += bias.view(-1, matrix.rows)[routes.experts.flatten()] if routes else bias
        y = _gate(y, gating) if matrix.gated else y
        return y if matrix.to_float else y.to(x.dtype)

    def per_head_linear(self, x: Tensor, matrices: Composite, width: int) -> Tensor:
        ((form, stack),) = matrices.submatrices
        heads = x.unflatten(1, (form.stack, -1))[..., : form.inputs].transpose(0, 1)
        products = (heads @ stack.weights.to(x.dtype).mT).transpose(0, 1)
        return functional.pad(products, (0, width - form.rows)).flatten(1).contiguous()

    def route(
        self, logits: Tensor, bias: Tensor | None, router: Router, batch: TorchBatch, scales: Tensor | None = None
    ) -> Routes:
        scores = logits.sigmoid() if router.sigmoid else logits.softmax(1)
        keys = (scores if router.sigmoid else logits) + (0 if bias is None else bias)
        if router.groups > 1:
            grouped = keys.unflatten(1, (router.groups, -1))
            ranked = grouped.topk(2).values.sum(2).argsort(dim=1, descending=True, stable=True)
            keys = grouped.masked_fill((ranked.argsort(1) >= router.chosen_groups)[..., None], -torch.inf).flatten(1)
        chosen = keys.argsort(dim=1, descending=True, stable=True)[:, : router.chosen]
        weights = scores.gather(1, chosen)
        held = (chosen >= router.held.start) & (chosen < router.held.stop)
        total = weights.sum(1, keepdim=True) if router.renormalizes else 1
        weights = weights / total * router.scale * (1 if scales is None else scales[chosen])
        return Routes(chosen.masked_fill(~held, -1).int(), weights, router)

    def combine(self, x: Tensor, routes: Routes, shared: Tensor | None = None) -> Tensor:
        weighted = x.view(*routes.weights.shape, -1) * routes.weights[..., None]
        total = weighted.masked_fill((routes.experts < 0)[..., None], 0).sum(1)
        return (total if shared is None else total + shared).to(x.dtype)

    def sum_squares(self, qkv: Tensor, norm: WideNorm) -> Tensor:
        parts = qkv[:, : norm.queries], qkv[:, norm.first_counted : norm.queries + norm.keys]
        return torch.stack([part.float().square().sum(1) for part in parts], dim=1)

    def normalize(self, qkv: Tensor, squares: Tensor, norm: WideNorm) -> None:
        spans = (slice(norm.queries), norm.all_queries), (slice(norm.queries, norm.queries + norm.keys), norm.all_keys)
        for (span, count), total in zip(spans, squares.split(1, dim=1), strict=True):
            qkv[:, span] = qkv[:, span] * torch.rsqrt(total / count + norm.eps) * norm.weight[span]

    def rotate_and_store(self, qkv: Tensor, attention: AttentionParams, cache: TorchCache, batch: TorchBatch) -> None:
        paged.rotate_and_store(qkv, attention, cache, batch)

    def store_latents(
        self,
        queries: Tensor,
        unfolded: Tensor,
        latents: Tensor,
        attention: AttentionParams,
        cache: TorchCache,
        batch: TorchBatch,
    ) -> None:
        paged.store_latents(queries, unfolded, latents, attention, cache, batch)

    def attend(self, qkv: Tensor, attention: AttentionParams, cache: TorchCache, batch: TorchBatch) -> Tensor:
        return paged.attend(qkv, attention, cache, batch, self.device)

    def attend_all(self, queries: Tensor, keys: Tensor, values: Tensor, heads: int) -> Tensor:
        q, k, v = (each.unflatten(1, (heads, -1)).transpose(0, 1)[None] for each in (queries, keys, values))
        return functional.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1)

    def convolve(self, x: Tensor, convolution: Convolution, cache: TorchCache, batch: TorchBatch) -> Tensor:
        return recurrent.convolve(x, convolution, cache, batch)

    def recur(self, qkv: Tensor, gates: Tensor, recurrence: Recurrence, cache: TorchCache, batch: TorchBatch) -> Tensor:
        self.device.progress += 1
        return recurrent.recur(qkv, gates, recurrence, cache, batch)

    def gated_norm(self, x: Tensor, gates: Tensor, norm: GatedNorm) -> None:
        x.copy_(recurrent.gated_norm(x, gates, norm))

    def previous_rows(self, x: Tensor, ring: Tensor, batch: TorchBatch) -> Tensor:
        rows, firsts = x.roll(1, 0), self.device.upload(batch.host.sequence_starts[:-1])
        rows[firsts] = ring[batch.slots[firsts], (batch.positions[firsts] - 1) % ring.shape[1]].to(x.dtype)
        return rows

    def keep_rows(self, x: Tensor, ring: Tensor, batch: TorchBatch) -> None:
        bounds, length = batch.host.sequence_starts, ring.shape[1]
        is_last = np.arange(bounds[-1]) + length >= np.repeat(bounds[1:], np.diff(bounds))
        rows = self.device.upload(np.flatnonzero(is_last).astype(np.int32))
        ring[batch.slots[rows], batch.positions[rows] % length] = x[rows].float().nan_to_num(0, 0, 0)

    def logits(self, x: Tensor, matrix: Tensor | Composite, batch: TorchBatch) -> Tensor:
        if isinstance(matrix, Composite):
            return multiply(x[batch.sampled_rows], matrix, None)
        return _project(x[batch.sampled_rows], matrix, None, torch.float32)

    def add_positions(self, residual: Tensor, positions: Tensor, segments: Tensor | None, batch: TorchBatch) -> None:
        if segments is not None:
            second = batch.table[batch.slots, SECOND_SEGMENT]
            residual += segments[((second > 0) & (batch.positions >= second) & (len(segments) > 1)).long()]
        residual += positions[batch.positions]

    def add_layer_norm(
        self, residual: Tensor, x: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, replaces: bool
    ) -> Tensor:
        if x is not None:
            residual += x
        normed = functional.layer_norm(residual, residual.shape[1:], weight, bias, eps)
        if replaces:
            residual.copy_(normed)
        return normed.to(self.activation_type)

    def rotate(self, qkv: Tensor, attention: EncoderAttention, rotary_table: Tensor, batch: TorchBatch) -> None:
        encoders.rotate(qkv, attention, rotary_table, batch)

    def attend_within(self, qkv: Tensor, attention: EncoderAttention, batch: TorchBatch) -> Tensor:
        return encoders.attend_within(qkv, attention, batch)

    def pool(self, x: Tensor, kind: PoolingType, batch: TorchBatch) -> Tensor:
        return encoders.pool(x, kind, batch)

    def ungated(self, matrix: Tensor | Composite) -> Tensor | Composite:
        return matrix.ungated(lambda own: own) if isinstance(matrix, Composite) else matrix

    def gate_halves(self, halves: Tensor, gating: Gating) -> Tensor:
        return _gate(halves.float(), gating).to(halves.dtype)

    def adapt(self, y: Tensor, x: Tensor | None, stack: AdapterStack, rows: AdaptedRows, batch: TorchBatch) -> None:
        adapters.adapt(y, x, stack, rows, batch)

    def adapt_embedding(self, y: Tensor, stack: AdapterStack, batch: TorchBatch, tokens: range, scale: float) -> None:
        adapters.adapt_embedding(y, stack, batch, tokens, scale)


def _gate(both: Tensor, gating: Gating) -> Tensor:
    gate, up = both.chunk(2, dim=1)
    if gating == SILU:
        return functional.silu(gate) * up
    gate, up = gate.clamp(max=gating.limit), up.clamp(-gating.limit, gating.limit)
    return gate * (gate * (gating.slope + gating.cubic * gate * gate)).sigmoid() * (up + gating.shift)


def _project(x: Tensor, matrix: Tensor, bias: Tensor | None, output_type: torch.dtype) -> Tensor:
    if x.dtype == matrix.dtype:
        y = x @ matrix.T
    else:
        chunks = matrix.split(max(1, _WIDENED_AT_ONCE // matrix.shape[1]))
        y = torch.cat([x @ chunk.to(x.dtype).T for chunk in chunks], dim=1)
    return (y if bias is None else y + bias).to(output_type)
