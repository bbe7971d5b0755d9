"""Cuts a step's attention into items for attention.cu. How it is cut changes the speed, and no bit of the result."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....common.units import ceil_div
from ..interface import StepLimits
from ..step_arrays import StepArrays
from .programs import SEGMENT, SPAN

HEADER_WORDS, ITEM_WORDS = 2, 7  # attention_work.cuh's Work and Item.
_PART_COLUMN = 5
_MOST_PARTS = 8192  # Of one token each. It bounds the scratch memory: any further tokens are not split.
_NOTHING = np.zeros(HEADER_WORDS, np.int32)

Words = NDArray[np.int32]
Flags = NDArray[np.bool_]


class Appetite(NamedTuple):
    """What keeps the card busy with one shape of the kernel."""

    tokens: int  # In one item.
    items: int  # At once. With 0, no context is split.


class Appetites(NamedTuple):
    narrow: Appetite = Appetite(1, 0)  # It takes the sequences that feed no more than one item's tokens.
    wide: Appetite = Appetite(64, 0)


class AttentionWork(NamedTuple):
    narrow: Words
    wide: Words
    merges: Words  # The wide items' runs of tokens that were split. The narrow kernel merges its own.
    parts: int  # The two kernels use the same room in turn.


def most_parts(tokens: int, max_model_len: int) -> int:
    return min(_MOST_PARTS, tokens * ceil_div(max_model_len, SEGMENT)) if max_model_len > SEGMENT else 0


def array_sizes(limits: StepLimits) -> dict[str, int]:
    items = limits.tokens + most_parts(limits.tokens, limits.layout.max_model_len)
    return dict.fromkeys(("narrow", "wide", "merges"), HEADER_WORDS + ITEM_WORDS * items)


def plan_attention(step: StepArrays, appetites: Appetites, sees_ahead: Flags | None = None) -> AttentionWork:
    """`sees_ahead` marks the rows that see later tokens of their image. They share no item with others."""
    bounds = step.sequence_starts
    if sees_ahead is not None:
        bounds = np.union1d(bounds, 1 + np.flatnonzero(np.diff(sees_ahead))).astype(np.int32)
    firsts, counts = bounds[:-1], np.diff(bounds)
    is_short = counts <= appetites.narrow.tokens
    narrow, narrow_parts = _items(step, firsts[is_short], counts[is_short], appetites.narrow.items, sees_ahead)
    if is_short.all():
        return AttentionWork(_listed(narrow), _NOTHING, _NOTHING, narrow_parts)

    tokens = appetites.wide.tokens
    runs = np.where(is_short, 0, -(-counts // tokens))
    skipped = _count_within(runs) * tokens
    left = np.repeat(counts, runs) - skipped
    wide, parts = _items(
        step, np.repeat(firsts, runs) + skipped, np.minimum(left, tokens), appetites.wide.items, sees_ahead
    )
    merges = wide[wide[:, _PART_COLUMN] == 1]  # Whatever is split has a second part.
    return AttentionWork(_listed(narrow), _listed(wide), _listed(merges), max(narrow_parts, parts))


def _items(step: StepArrays, firsts: Words, counts: Words, at_once: int, sees_ahead: Flags | None) -> tuple[Words, int]:
    """For runs of tokens. Also return how many parts they write. A run that sees ahead is never split."""
    ends = step.positions[firsts] + counts
    part_keys, splits = _split(ends if sees_ahead is None else ends * ~sees_ahead[firsts], counts, at_once)
    parts = splits * counts
    # The longest items come first, so that none ends the step late.
    order = np.argsort(-np.where(splits, part_keys, ends), kind="stable")
    repeats = np.maximum(splits[order], 1)
    columns = (
        firsts,
        counts,
        step.slots[firsts],
        ends - counts,
        part_keys * (splits > 0),
        splits,
        parts.cumsum() - parts,
    )
    items = np.array(columns, np.int32).T[np.repeat(order, repeats)]
    items[:, _PART_COLUMN] = _count_within(repeats)
    return items, int(parts.sum())


def _split(ends: Words, counts: Words, at_once: int) -> tuple[int, Words]:
    """The keys in a part, and each run's number of parts, or 0.

    A run is split if it alone would take over half of a block's fair share of the step.
    """
    if not at_once:
        return SPAN, np.zeros_like(ends)
    longest = max(int(ends.sum()) // (2 * at_once), SEGMENT)
    for part_keys in (SPAN,) if longest >= SPAN else (SEGMENT, SPAN):
        splits = np.where(ends > max(longest, part_keys), -(-ends // part_keys), 0)
        if splits @ counts <= _MOST_PARTS:
            return part_keys, splits
    order = np.argsort(-ends, kind="stable")
    splits[order[(splits * counts)[order].cumsum() > _MOST_PARTS]] = 0
    return SPAN, splits


def _count_within(repeats: Words) -> Words:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    counted: Words = np.arange(repeats.sum()) - np.repeat(repeats.cumsum() - repeats, repeats)
    return counted


def _listed(items: Words) -> Words:
    return np.concatenate([(len(items), items[:, 1].max(initial=0)), items.ravel()], dtype=np.int32)
