"""The ops of encoders and pooled heads, in plain torch, a sequence at a time."""

import itertools

import torch
from torch import Tensor
from torch.nn import functional

from ..encoders import FARTHEST_BUCKET, EncoderAttention, PoolingType
from .runner import TorchBatch


def rotate(qkv: Tensor, attention: EncoderAttention, rotary_table: Tensor, batch: TorchBatch) -> None:
    cos, sin = rotary_table[batch.positions][:, None].chunk(2, dim=2)
    heads = qkv.unflatten(1, (-1, attention.head_size))[:, : 2 * attention.heads]
    first, second = heads.float().chunk(2, dim=2)
    heads.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin], dim=2))


def attend_within(qkv: Tensor, attention: EncoderAttention, batch: TorchBatch) -> Tensor:
    out = qkv.new_zeros((len(qkv), attention.heads * attention.head_size))
    for start, end in itertools.pairwise(batch.host.sequence_starts.tolist()):
        q, k, v = qkv[start:end].unflatten(1, (3, attention.heads, -1)).permute(1, 2, 0, 3)[:, None]
        mask = _added_to_scores(attention, end - start, qkv)
        out[start:end] = functional.scaled_dot_product_attention(q, k, v, mask)[0].transpose(0, 1).flatten(1)
    return out


def pool(x: Tensor, kind: PoolingType, batch: TorchBatch) -> Tensor:
    if kind is PoolingType.LAST or not len(batch.sampled_rows):
        return x[batch.sampled_rows].float()
    lasts = batch.host.sampled_rows
    spans = (
        x[first : last + 1].float() for first, last in zip(lasts - batch.host.positions[lasts], lasts, strict=True)
    )
    if kind is PoolingType.CLS:
        return torch.stack([rows[0] for rows in spans])
    return torch.stack([rows.mean(0) if kind is PoolingType.MEAN else rows.amax(0) for rows in spans])


def _added_to_scores(attention: EncoderAttention, length: int, like: Tensor) -> Tensor | None:
    if attention.biases is None and not attention.reach:
        return None
    positions = torch.arange(length, device=like.device)
    distances, added = positions - positions[:, None], like.new_zeros((length, length))
    if attention.biases is not None:
        buckets = attention.buckets.long()[distances.clamp(-FARTHEST_BUCKET, FARTHEST_BUCKET) + FARTHEST_BUCKET]
        added = attention.biases[buckets].permute(2, 0, 1).to(like.dtype).contiguous()
    return added.masked_fill(distances.abs() > (attention.reach or length), -torch.inf)
