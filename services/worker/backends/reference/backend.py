from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ...engine.block_pool import BLOCK_SIZE
from ...engine.step import Runner
from ..composite import Composite, PackedRows, PieceForm, Router, WideNorm
from ..dtypes import DType, RawArray
from ..interface import Attention, Backend, CacheShape, Forward, StepLimits
from ..step_arrays import TOKEN
from .device import Device
from .pieces import Routes, TorchPiece, multiply, new_torch_piece
from .runner import TorchBatch, TorchRunner
from .sampling import sample_row

_WIDENED_AT_ONCE = 1 << 18  # Elements. A matrix is widened in pieces that stay in the processor's cache.
_SCORES_AT_ONCE = 1 << 22  # For each head. Attention may hold them all, so long prompts go in pieces.


class ReferenceBackend(Backend):
    """Matrices are [outputs, inputs]. A layer's cache is [blocks, key or value, KV heads, BLOCK_SIZE, head size]."""

    def __init__(self, dtype: DType, device: Device) -> None:
        self.dtype, self.device = dtype, device
        self.label = "reference (torch)"
        self.identity = f"reference {torch.__version__} {device.architecture}"
        self.weight_type: torch.dtype = getattr(torch, dtype.name)
        self.activation_type: torch.dtype = self.weight_type
        self.cache_type: torch.dtype = self.weight_type
        if not self.on_gpu and dtype.size == 2:
            self.activation_type, self.cache_type = torch.float32, torch.float16

    def new_matrix(self, shape: tuple[int, ...], gated: bool) -> Tensor:
        return torch.empty(shape, dtype=self.weight_type, device=self.device.place)

    def write_rows(self, matrix: Tensor, first_row: int, rows: RawArray) -> None:
        values = torch.from_numpy(rows.bits).view(getattr(torch, rows.dtype.name))
        matrix[first_row : first_row + len(values)].copy_(values)

    def new_piece(self, form: PieceForm) -> TorchPiece:
        return new_torch_piece(form, self.weight_type, self.device.place)

    def write_piece(self, piece: TorchPiece, place: int, first_row: int, rows: RawArray | PackedRows) -> None:
        if isinstance(rows, RawArray):
            return self.write_rows(piece.weights[place], first_row, rows)
        piece.write(place, first_row, rows)

    def new_vector(self, values: NDArray[np.float32]) -> Tensor:
        return torch.from_numpy(values).to(self.device.place)

    def write_vector(self, vector: Tensor, values: NDArray[np.float32]) -> None:
        vector[: len(values)].copy_(torch.from_numpy(values))

    def block_bytes(self, shape: CacheShape) -> int:
        return shape.layers * 2 * shape.kv_heads * BLOCK_SIZE * shape.head_size * int(self.cache_type.itemsize)

    def new_cache(self, shape: CacheShape, blocks: int) -> list[Tensor]:
        size = (shape.layers, blocks, 2, shape.kv_heads, BLOCK_SIZE, shape.head_size)
        return list(torch.empty(size, dtype=self.cache_type, device=self.device.place))

    def new_runner(self, forward: Forward, caches: Sequence[Tensor], limits: StepLimits) -> Runner:
        return TorchRunner(self.device, lambda batch: forward(batch, caches), self.sample, limits, self.role)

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

    def rotate_and_store(self, qkv: Tensor, attention: Attention, cache: Tensor, batch: TorchBatch) -> None:
        queries, keys, values = _split_heads(qkv, attention)
        cos, sin = attention.rotary_table[batch.positions, None].chunk(2, dim=2)

        def rotate(heads: Tensor, norm: Tensor | None) -> Tensor:
            heads = heads.float() if norm is None else _norm(heads.float(), norm, attention.norm_eps)
            a, b = heads[..., : attention.rotary_size].chunk(2, dim=2)
            return torch.cat([a * cos - b * sin, b * cos + a * sin, heads[..., attention.rotary_size :]], dim=2)

        queries.copy_(rotate(queries, attention.q_norm))
        both = torch.stack([rotate(keys, attention.k_norm), values.float()], dim=1)
        limit = torch.finfo(cache.dtype).max
        blocks = batch.table[batch.slots, batch.layout.blocks + batch.positions // BLOCK_SIZE]
        cache[blocks, :, :, batch.positions % BLOCK_SIZE] = both.clamp(-limit, limit).to(cache.dtype)

    def attend(self, qkv: Tensor, attention: Attention, cache: Tensor, batch: TorchBatch) -> Tensor:
        queries, host, outputs = _split_heads(qkv, attention)[0], batch.host, []
        groups = np.repeat(np.arange(attention.kv_heads, dtype=np.int32), np.diff(attention.head_starts))
        kv_head_of = self.device.upload(groups)
        for first, end in zip(host.sequence_starts[:-1].tolist(), host.sequence_starts[1:].tolist(), strict=True):
            seen = torch.arange(int(host.positions[end - 1]) + 1, device=qkv.device)
            blocks = batch.table[int(host.slots[first]), batch.layout.blocks + seen // BLOCK_SIZE]
            keys, values = cache[blocks, :, :, seen % BLOCK_SIZE].to(qkv.dtype).permute(1, 2, 0, 3)[:, kv_head_of]
            step = max(1, _SCORES_AT_ONCE // len(seen))
            for own, positions in zip(
                queries[first:end].split(step), batch.positions[first:end].split(step), strict=True
            ):
                distance = positions[:, None] - seen
                visible = (distance >= 0) & (distance < (attention.window or len(seen)))
                by_head = own.transpose(0, 1)[None]
                output = functional.scaled_dot_product_attention(by_head, keys[None], values[None], visible)
                outputs.append(output[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def logits(self, x: Tensor, matrix: Tensor | Composite, batch: TorchBatch) -> Tensor:
        if isinstance(matrix, Composite):
            return multiply(x[batch.sampled_rows], matrix, None)
        return _project(x[batch.sampled_rows], matrix, None, torch.float32)

    def sample(self, logits: Tensor, batch: TorchBatch) -> Tensor:
        """Return a row of results for each row of logits, and append the tokens to the slot table."""
        host, results = batch.host, np.zeros((len(logits), batch.layout.result_width), np.int32)
        slots = batch.slots[batch.sampled_rows]
        rows = zip(logits.cpu().numpy(), batch.table[slots].cpu().numpy(), results, strict=True)
        for (own_logits, slot, result), position in zip(rows, host.positions[host.sampled_rows].tolist(), strict=True):
            sample_row(own_logits, slot, batch.layout, position + 1, result)
        on_device = self.device.upload(results.ravel()).view(results.shape)
        batch.append(on_device[:, TOKEN])
        return on_device


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight


def _project(x: Tensor, matrix: Tensor, bias: Tensor | None, output_type: torch.dtype) -> Tensor:
    if x.dtype == matrix.dtype:
        y = x @ matrix.T
    else:
        pieces = matrix.split(max(1, _WIDENED_AT_ONCE // matrix.shape[1]))
        y = torch.cat([x @ piece.to(x.dtype).T for piece in pieces], dim=1)
    return (y if bias is None else y + bias).to(output_type)


def _split_heads(qkv: Tensor, attention: Attention) -> tuple[Tensor, ...]:
    heads = qkv.view(len(qkv), -1, attention.head_size)
    return tuple(heads.split([attention.heads, attention.kv_heads, attention.kv_heads], dim=1))
