"""Quantizing in plain torch, on any device. The CPU kernels give the same bits."""

import torch
from torch import Tensor

from ..composite import Code
from ..quantizing import LARGEST_FLOAT8, LEAST_SCALE, Quantized, Recipe


def quantize(rows: Tensor, recipe: Recipe) -> Quantized:
    """The rows are whole groups."""
    groups = rows.float().view(len(rows), -1, recipe.group or rows.shape[1])
    codes, scales, zeros = (_to_float8 if recipe.code is Code.FLOAT8 else _to_integers)(groups, recipe)
    codes = codes.flatten(1)
    if recipe.code is Code.INT4:
        codes = codes[:, ::2] | codes[:, 1::2] << 4
    scales = scales.masked_fill(~groups.isfinite().all(-1, keepdim=True), torch.nan)
    return Quantized(codes.cpu().numpy(), scales[..., 0].cpu().numpy(), zeros[..., 0].to(torch.uint8).cpu().numpy())


def _to_float8(groups: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor, Tensor]:
    scales = _held(groups.abs().amax(-1, keepdim=True) * (1 / LARGEST_FLOAT8), recipe)
    codes = (groups / scales).clamp(-LARGEST_FLOAT8, LARGEST_FLOAT8).to(torch.float8_e4m3fn)
    return codes.view(torch.uint8), scales, torch.zeros_like(scales)


def _to_integers(groups: Tensor, recipe: Recipe) -> tuple[Tensor, Tensor, Tensor]:
    top = 2**recipe.code.bits - 1
    low, high = groups.amin(-1, keepdim=True).clamp(max=0), groups.amax(-1, keepdim=True).clamp(min=0)
    factors = groups.new_tensor(recipe.factors).view(-1, 1, 1, 1)
    scales = _held((high - low) * (1 / top) * factors, recipe)
    inverses = scales.reciprocal()
    zeros = (top / 2 - (high + low) * 0.5 * inverses).round().clamp(0, top)
    levels = (groups * inverses).round_().clamp_(-zeros, top - zeros)
    squares = groups * groups
    importance = squares + _sum_by_halves(squares) * (1 / recipe.group)
    errors = _sum_by_halves((levels * scales).sub_(groups).square_().mul_(importance))
    best = errors.argmin(0, keepdim=True)  # The first of equals.
    levels, scales, zeros = (each.take_along_dim(best, 0)[0] for each in (levels, scales, zeros))
    return (levels + zeros).to(torch.uint8), scales, zeros


def _held(scales: Tensor, recipe: Recipe) -> Tensor:
    last_bit = 1 << (23 - recipe.scale_bits)
    return (scales.clamp(min=LEAST_SCALE).view(torch.int32) + last_bit // 2 & -last_bit).view(torch.float32)


def _sum_by_halves(terms: Tensor) -> Tensor:
    """torch's own order depends on the device and the shape, and could tip a near tie."""
    while terms.shape[-1] > 1:
        terms = torch.add(*terms.chunk(2, -1))
    return terms
