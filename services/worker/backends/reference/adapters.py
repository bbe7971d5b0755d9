"""Applies adapters in plain torch, an adapter and a module at a time."""

import itertools
from collections.abc import Iterator

from torch import Tensor

from ..adapters import IS_AFFINE, IS_WHOLE, RANK, AdaptedRows, AdapterStack
from ..slot_table import ADAPTER_SLOT
from .runner import TorchBatch


def adapt(y: Tensor, x: Tensor | None, stack: AdapterStack, rows: AdaptedRows, batch: TorchBatch) -> None:
    if x is not None and rows is AdaptedRows.PICKED:
        x = x[batch.sampled_rows]
    slots = batch.slots if rows is AdaptedRows.EVERY else batch.slots[batch.sampled_rows]
    for own, slot, part, contents in _parts_in_use(stack, batch.table[slots, ADAPTER_SLOT]):
        columns, rank = slice(*stack.starts[part : part + 2]), int(contents[RANK])
        sums = y[own, columns].float()
        if x is not None and contents[IS_WHOLE]:
            sums = x[own].float() @ stack.whole[slot, columns].float().T
        if contents[IS_AFFINE]:
            sums = sums * stack.factors[slot, columns] + stack.shifts[slot, columns]
        if x is not None and rank:
            low = (x[own].float() @ stack.down[slot, part, :rank].float().T).to(x.dtype)
            sums += low.float() @ stack.up[slot, :rank, columns].float()
        y[own, columns] = sums.to(y.dtype)


def adapt_embedding(y: Tensor, stack: AdapterStack, batch: TorchBatch, tokens: range, scale: float) -> None:
    ids = batch.tokens() - tokens.start
    adapters = batch.table[batch.slots, ADAPTER_SLOT].masked_fill((ids < 0) | (ids >= len(tokens)), -1)
    for own, slot, _, contents in _parts_in_use(stack, adapters):
        if contents[IS_WHOLE]:
            y[own] = stack.whole[slot, ids[own]].float() * scale
        if contents[IS_AFFINE]:
            y[own] *= stack.factors[slot]
        if rank := int(contents[RANK]):
            y[own] += stack.down[slot, 0, :rank][:, ids[own]].float().T @ stack.up[slot, :rank].float() * scale


def _parts_in_use(stack: AdapterStack, adapters: Tensor) -> Iterator[tuple[Tensor, int, int, list[float]]]:
    """Given each row's adapter slot: the rows of a slot, that slot, a part, and what the slot has for it."""
    modules = enumerate(stack.parts[:-1, 1].int().tolist())
    for slot, (part, module) in itertools.product(set(adapters.tolist()) - {-1}, modules):
        if any(contents := stack.contents[slot, module].tolist()):
            yield adapters == slot, slot, part, contents
