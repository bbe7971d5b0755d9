"""Paged attention, and the rotation before it, in plain torch."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ...cache.spec import BLOCK_SIZE
from ..image_rows import AHEAD
from ..ops import AttentionParams
from .cache import TorchCache
from .device import Device
from .runner import TorchBatch

_SCORES_AT_ONCE = 1 << 22  # For each head. Attention may hold them all, so long prompts go in chunks.


def rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * (1 if weight is None else weight)


def rotate_and_store(qkv: Tensor, attention: AttentionParams, cache: TorchCache, batch: TorchBatch) -> None:
    heads, (cos, sin) = qkv.view(len(qkv), -1, attention.head_size), _angles(attention, batch)
    first, second = slice(cos.shape[2]), slice(attention.second_half, attention.second_half + cos.shape[2])

    def rotate(own: Tensor, norm: Tensor | None) -> Tensor:
        own = own.to(torch.float32, copy=True) if norm is None else rms_norm(own, norm, attention.norm_eps)
        own[..., first], own[..., second] = _turn(own[..., first], own[..., second], cos, sin)
        return own

    queries = heads[:, : attention.heads]
    factors = 1 if attention.query_scales is None else attention.query_scales[batch.positions, None, None]
    queries.copy_(rotate(queries, attention.q_norm) * factors)
    if attention.stores:
        keys, values = heads[:, attention.heads :].chunk(2, dim=1)
        values = rms_norm(values, None, attention.norm_eps) if attention.norms_values else values.float()
        _store(torch.stack([rotate(keys, attention.k_norm), values], dim=1), attention, cache, batch)


def store_latents(
    queries: Tensor, unfolded: Tensor, latents: Tensor, attention: AttentionParams, cache: TorchCache, batch: TorchBatch
) -> None:
    (cos, sin), size = _angles(attention, batch), attention.rotary_size

    def rotate(own: Tensor) -> Tensor:
        own = own[..., -size:].float()
        if attention.is_interleaved:
            return torch.stack(_turn(own[..., ::2], own[..., 1::2], cos, sin), dim=3).flatten(2)
        first, second = own.chunk(2, dim=2)
        return torch.cat(_turn(first, second, cos, sin), dim=2)

    queries.unflatten(1, (attention.heads, -1))[..., -size:] = rotate(unfolded.unflatten(1, (attention.heads, -1)))
    normed = rms_norm(latents[:, None, :-size], attention.k_norm, attention.norm_eps)
    _store(torch.cat([normed, rotate(latents[:, None])], dim=2)[:, None], attention, cache, batch)


def attend(qkv: Tensor, attention: AttentionParams, cache: TorchCache, batch: TorchBatch, device: Device) -> Tensor:
    queries, host, outputs = qkv.view(len(qkv), -1, attention.head_size)[:, : attention.heads], batch.host, []
    kv_head_of = device.upload(np.repeat(np.arange(attention.kv_heads, dtype=np.int32), np.diff(attention.head_starts)))
    lasts = batch.positions + batch.image_rows[: len(qkv), AHEAD] * attention.sees_whole_images  # That each row sees.
    for first, end in zip(host.sequence_starts[:-1].tolist(), host.sequence_starts[1:].tolist(), strict=True):
        seen = torch.arange(
            int((lasts if attention.sees_whole_images else host.positions)[end - 1]) + 1, device=qkv.device
        )
        reach = attention.window or len(seen)
        # Blocks that have left the window may hold NaN, which a mask would not hide, so a later key stands in.
        held = seen.clamp(min=int(host.positions[first]) + 1 - reach)
        blocks = batch.table[int(host.slots[first]), batch.layout.blocks_of(cache.group) + held // BLOCK_SIZE]
        cached = cache.read(blocks, held, attention.cache_scales).to(qkv.dtype).permute(1, 2, 0, 3)
        cached = cached.expand(-1, attention.heads, -1, -1) if attention.kv_heads == 1 else cached[:, kv_head_of]
        step = max(1, _SCORES_AT_ONCE // len(seen))
        chunks = (each[first:end].split(step) for each in (queries, batch.positions, lasts))
        for own, positions, last in zip(*chunks, strict=True):
            distance = positions[:, None] - seen
            is_near = distance < (positions[:, None].clamp(min=1) if attention.skips_first else reach)
            output = _weigh(own.transpose(0, 1), cached, (seen <= last[:, None]) & is_near, attention)
            outputs.append(output[..., : attention.value_size].transpose(0, 1).flatten(1))
    return torch.cat(outputs)


def _weigh(queries: Tensor, cached: Tensor, mask: Tensor, attention: AttentionParams) -> Tensor:
    if attention.sinks is not None:  # One more key and value, of zeros, whose score the mask gives.
        cached, hidden = functional.pad(cached, (0, 0, 0, 1)), torch.where(mask, 0, -torch.inf)
        sinks = attention.sinks[:, None, None].expand(-1, len(mask), 1)
        mask = torch.cat([hidden.expand(len(sinks), -1, -1), sinks], dim=2).to(queries.dtype)
    return functional.scaled_dot_product_attention(queries[None], cached[:1], cached[-1:], mask, scale=attention.scale)[
        0
    ]


def _angles(attention: AttentionParams, batch: TorchBatch) -> tuple[Tensor, Tensor]:
    if attention.rotary_axes is None:
        angles = attention.rotary_table[batch.positions]
    else:
        offsets = batch.image_rows[: len(batch.positions), attention.rotary_axes.long().repeat(2)]
        angles = attention.rotary_table.gather(0, (batch.positions[:, None] + offsets).long())
    cos, sin = angles[:, None].chunk(2, dim=2)
    return cos, sin


def _turn(a: Tensor, b: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return a * cos - b * sin, b * cos + a * sin


def _store(rows: Tensor, attention: AttentionParams, cache: TorchCache, batch: TorchBatch) -> None:
    blocks = batch.table[batch.slots, batch.layout.blocks_of(cache.group) + batch.positions // BLOCK_SIZE]
    cache.write(blocks, batch.positions, rows, attention.cache_scales)
