"""The recurrent layers' ops in plain torch. A head's state is [value size, key size], as the CUDA kernels hold it."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from ....common.units import round_up
from ...cache.spec import STATE_UNIT
from ...cache.states import BLOCK_LISTS
from ..recurrence import HISTORY, UNIT_LENGTH_EPS, Convolution, GatedNorm, Recurrence, history_floats, matrix_floats
from .attention import rms_norm
from .cache import TorchCache
from .runner import TorchBatch


def convolve(x: Tensor, convolution: Convolution, cache: TorchCache, batch: TorchBatch) -> Tensor:
    channels = convolution.channels
    inputs, *gates = x.float().split(channels, dim=1)
    inputs, out = inputs * gates[0] if convolution.is_gated else inputs, inputs.new_zeros((len(x), channels))

    def advance(state: Tensor, rows: slice) -> None:
        history = state.view(-1, HISTORY, STATE_UNIT).transpose(0, 1)
        joined = torch.cat([history.flatten(1), functional.pad(inputs[rows], (0, -channels % STATE_UNIT))])
        windows = joined[HISTORY + 1 - convolution.taps :, :channels].unfold(0, convolution.taps, 1)
        out[rows] = (windows * convolution.weight).sum(2)
        history.copy_(joined[-HISTORY:].view(history.shape))

    _run_sequences(advance, history_floats(channels), cache, batch)
    if convolution.bias is not None:
        out += convolution.bias
    return (out * gates[1] if convolution.is_gated else functional.silu(out)).to(x.dtype)


def recur(qkv: Tensor, gates: Tensor, own: Recurrence, cache: TorchCache, batch: TorchBatch) -> Tensor:
    *both, values = qkv.float().split([own.key_heads * own.key_size] * 2 + [own.heads * own.value_size], dim=1)
    queries, keys = (
        each.unflatten(1, (own.key_heads, -1)).repeat_interleave(own.heads // own.key_heads, dim=1) for each in both
    )
    values = functional.pad(values.unflatten(1, (own.heads, -1)), (0, -own.value_size % STATE_UNIT))
    rates = steps = functional.softplus(gates[:, : own.heads] + own.step_bias)[..., None]
    decays, out = (-own.log_rate.exp()[:, None] * steps).exp(), torch.zeros_like(values)
    if own.skip is None:
        queries, keys = (x * (x.square().sum(2, keepdim=True) + UNIT_LENGTH_EPS).rsqrt() for x in (queries, keys))
        queries, rates = queries * own.key_size**-0.5, gates[:, own.heads :, None].sigmoid()

    def advance(state: Tensor, rows: slice) -> None:
        matrix = state.view(own.heads, -1, round_up(own.key_size, STATE_UNIT))[..., : own.key_size]
        for row in range(rows.start, rows.stop):
            matrix *= decays[row, ..., None]
            recalled = (matrix * keys[row, :, None]).sum(2) if own.skip is None else 0
            matrix += (rates[row] * (values[row] - recalled))[..., None] * keys[row, :, None]
            out[row] = (matrix * queries[row, :, None]).sum(2)

    _run_sequences(advance, matrix_floats(own.heads, own.key_size, own.value_size), cache, batch)
    out = out if own.skip is None else out + own.skip[:, None] * values
    return out[..., : own.value_size].flatten(1).to(qkv.dtype).contiguous()


def gated_norm(x: Tensor, gates: Tensor, norm: GatedNorm) -> Tensor:
    factors, weight = functional.silu(gates[:, -x.shape[1] :].float()), norm.weight
    runs = (x * factors if norm.gates_first else x).reshape(-1, norm.size)
    normed: Tensor = (rms_norm(runs, weight.new_ones(()), norm.eps).view(-1, len(weight)) * weight).view(x.shape)
    return (normed if norm.gates_first else normed * factors).to(x.dtype)


def _run_sequences(advance: Callable[[Tensor, slice], None], floats: int, cache: TorchCache, batch: TorchBatch) -> None:
    """`advance` takes some rows into a state, in place. slot_table.h says which state is read, and which written."""
    pages, (slots, positions, bounds, _) = cache.pages, batch.host
    for first, end in zip(bounds[:-1].tolist(), bounds[1:].tolist(), strict=True):
        table, start = batch.table[int(slots[first]), batch.layout.states : batch.layout.tokens], int(positions[first])
        (resumed_at, commit_at, snapshot_at), (source, own, snapshot) = (
            table[:BLOCK_LISTS].tolist(),
            table[BLOCK_LISTS:].view(3, -1),
        )
        whole = pages[source if start == resumed_at else own] if start else torch.zeros_like(pages[own])
        row = first
        for stop, blocks in _stores(start, start + end - first, snapshot_at, commit_at, snapshot, own):
            if row < (row_of_stop := first + stop - start):
                advance(whole.view(-1)[:floats], slice(row, row := row_of_stop))
            if blocks is not None:
                pages[blocks] = whole


def _stores(
    start: int, end: int, snapshot_at: int, commit_at: int, snapshot: Tensor, own: Tensor
) -> Iterator[tuple[int, Tensor | None]]:
    if max(start, 1) <= snapshot_at < end:
        yield snapshot_at, snapshot
    yield commit_at if start < commit_at < end else end, own
    yield end, None
