"""Every op in plain torch. Matrices are [outputs, inputs]."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ...cache.spec import BLOCK_SIZE
from ..composite import Composite, Router, WideNorm
from ..ops import Activation, AttentionParams, Ops
from .cache import TorchCache
from .device import Device
from .runner import TorchBatch
from .submatrices import Routes, multiply

_WIDENED_AT_ONCE = 1 << 18  # Elements. A matrix is widened in chunks that stay in the processor's cache.
_SCORES_AT_ONCE = 1 << 22  # For each head. Attention may hold them all, so long prompts go in chunks.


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

    def embed(self, table: Tensor, batch: TorchBatch, first_token: int = 0) -> Tensor:
        rows = batch.table[batch.slots, batch.layout.tokens + batch.positions] - first_token
        held = rows.clamp(0, len(table) - 1)
        return batch.with_features(table[held].float().masked_fill_((held != rows)[:, None], 0), self.device)

    def add_norm(self, residual: Tensor, x: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        if x is not None:
            residual += x
        return _norm(residual, weight, eps).to(self.activation_type)

    def norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        if bias is None:
            return _norm(x.float(), weight, eps)
        return functional.layer_norm(x.float(), x.shape[1:], weight, bias, eps)

    def add(self, residual: Tensor, x: Tensor) -> None:
        residual += x

    def scale(self, x: Tensor, factor: float) -> None:
        x *= factor

    def activate(self, x: Tensor, kind: Activation, times: Tensor | None = None) -> Tensor:
        if kind is Activation.SILU:
            x = functional.silu(x)
        else:
            x = functional.gelu(x, approximate="none" if kind is Activation.GELU else "tanh")
        return x if times is None else x * times

    def linear(self, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        self.device.progress += 1
        return _project(x, matrix, bias, x.dtype)

    def gated_linear(self, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        gate, up = _project(x, matrix, bias, x.dtype).float().chunk(2, dim=1)
        return (functional.silu(gate) * up).to(x.dtype)

    def mixed_linear(self, x: Tensor, matrix: Composite, bias: Tensor | None, routes: Routes | None = None) -> Tensor:
        self.device.progress += 1
        y = multiply(x, matrix, routes) + (0 if bias is None else bias)
        if matrix.gated:
            gate, up = y.chunk(2, dim=1)
            y = functional.silu(gate) * up
        return y if matrix.to_float else y.to(x.dtype)

    def route(self, logits: Tensor, bias: Tensor | None, router: Router, batch: TorchBatch) -> Routes:
        scores = logits.sigmoid() if router.sigmoid else logits.softmax(1)
        keys = (scores if router.sigmoid else logits) + (0 if bias is None else bias)
        chosen = keys.argsort(dim=1, descending=True, stable=True)[:, : router.chosen]
        weights = scores.gather(1, chosen)
        held = (chosen >= router.held.start) & (chosen < router.held.stop)
        total = weights.sum(1, keepdim=True) if router.renormalizes else 1
        return Routes(chosen.masked_fill(~held, -1).int(), weights / total, router)

    def combine(self, x: Tensor, routes: Routes) -> Tensor:
        weighted = x.view(*routes.weights.shape, -1) * routes.weights[..., None]
        return weighted.masked_fill((routes.experts < 0)[..., None], 0).sum(1).to(x.dtype)

    def sum_squares(self, qkv: Tensor, norm: WideNorm) -> Tensor:
        parts = qkv[:, : norm.queries], qkv[:, norm.first_counted : norm.queries + norm.keys]
        return torch.stack([part.float().square().sum(1) for part in parts], dim=1)

    def normalize(self, qkv: Tensor, squares: Tensor, norm: WideNorm) -> None:
        spans = (slice(norm.queries), norm.all_queries), (slice(norm.queries, norm.queries + norm.keys), norm.all_keys)
        for (span, count), total in zip(spans, squares.split(1, dim=1), strict=True):
            qkv[:, span] = qkv[:, span] * torch.rsqrt(total / count + norm.eps) * norm.weight[span]

    def rotate_and_store(self, qkv: Tensor, attention: AttentionParams, cache: TorchCache, batch: TorchBatch) -> None:
        queries, keys, values = _split_heads(qkv, attention)
        cos, sin = attention.rotary_table[batch.positions, None].chunk(2, dim=2)

        def rotate(heads: Tensor, norm: Tensor | None) -> Tensor:
            heads = heads.float() if norm is None else _norm(heads.float(), norm, attention.norm_eps)
            a, b = heads[..., : attention.rotary_size].chunk(2, dim=2)
            return torch.cat([a * cos - b * sin, b * cos + a * sin, heads[..., attention.rotary_size :]], dim=2)

        queries.copy_(rotate(queries, attention.q_norm))
        both = torch.stack([rotate(keys, attention.k_norm), values.float()], dim=1)
        limit = torch.finfo(cache.pages.dtype).max
        blocks = batch.table[batch.slots, batch.layout.blocks_of(cache.group) + batch.positions // BLOCK_SIZE]
        cache.pages[blocks, :, :, batch.positions % BLOCK_SIZE] = both.clamp(-limit, limit).to(cache.pages.dtype)

    def attend(self, qkv: Tensor, attention: AttentionParams, cache: TorchCache, batch: TorchBatch) -> Tensor:
        queries, host, outputs = _split_heads(qkv, attention)[0], batch.host, []
        groups = np.repeat(np.arange(attention.kv_heads, dtype=np.int32), np.diff(attention.head_starts))
        kv_head_of = self.device.upload(groups)
        for first, end in zip(host.sequence_starts[:-1].tolist(), host.sequence_starts[1:].tolist(), strict=True):
            seen = torch.arange(int(host.positions[end - 1]) + 1, device=qkv.device)
            # Blocks that have left the window may hold NaN, which a mask would not hide, so a later key stands in.
            held = seen.clamp(min=int(host.positions[first]) + 1 - (attention.window or len(seen)))
            blocks = batch.table[int(host.slots[first]), batch.layout.blocks_of(cache.group) + held // BLOCK_SIZE]
            keys, values = cache.pages[blocks, :, :, held % BLOCK_SIZE].to(qkv.dtype).permute(1, 2, 0, 3)[:, kv_head_of]
            step = max(1, _SCORES_AT_ONCE // len(seen))
            for own, positions in zip(
                queries[first:end].split(step), batch.positions[first:end].split(step), strict=True
            ):
                distance = positions[:, None] - seen
                visible = (distance >= 0) & (distance < (attention.window or len(seen)))
                by_head = own.transpose(0, 1)[None]
                output = functional.scaled_dot_product_attention(
                    by_head, keys[None], values[None], visible, scale=attention.scale
                )
                outputs.append(output[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def attend_all(self, queries: Tensor, keys: Tensor, values: Tensor, heads: int) -> Tensor:
        q, k, v = (each.unflatten(1, (heads, -1)).transpose(0, 1)[None] for each in (queries, keys, values))
        return functional.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1)

    def logits(self, x: Tensor, matrix: Tensor | Composite, batch: TorchBatch) -> Tensor:
        if isinstance(matrix, Composite):
            return multiply(x[batch.sampled_rows], matrix, None)
        return _project(x[batch.sampled_rows], matrix, None, torch.float32)


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def _project(x: Tensor, matrix: Tensor, bias: Tensor | None, output_type: torch.dtype) -> Tensor:
    if x.dtype == matrix.dtype:
        y = x @ matrix.T
    else:
        chunks = matrix.split(max(1, _WIDENED_AT_ONCE // matrix.shape[1]))
        y = torch.cat([x @ chunk.to(x.dtype).T for chunk in chunks], dim=1)
    return (y if bias is None else y + bias).to(output_type)


def _split_heads(qkv: Tensor, attention: AttentionParams) -> tuple[Tensor, ...]:
    heads = qkv.view(len(qkv), -1, attention.head_size)
    return tuple(heads.split([attention.heads, attention.kv_heads, attention.kv_heads], dim=1))
