"""Cuts a step's attention into items for attention.cu. How it is cut changes the speed, and no bit of the result."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....common.units import ceil_div
from ..interface import StepLimits
from ..step_arrays import StepArrays
from .programs import SEGMENT, WIDE

_ITEM_WORDS = 5  # The first token, how many, their slot, the first one's position, and the segment.
_MOST_NARROW_TOKENS = 4  # A sequence that feeds no more, as with a draft, is taken a token at a time.
_MOST_PARTS = 4096  # A million tokens of context. It bounds the scratch memory; any further tokens are not split.


class AttentionWork(NamedTuple):
    """Both lists start with their number of items."""

    narrow: NDArray[np.int32]  # Single tokens, a segment at a time where the context is long. Those come first.
    wide: NDArray[np.int32]  # Runs of a prompt's tokens.
    first_parts: NDArray[np.int32]  # For each token, its first item if it is split, or else -1.
    parts: int


def most_parts(tokens: int, max_model_len: int) -> int:
    return min(_MOST_PARTS, tokens * ceil_div(max_model_len, SEGMENT)) if max_model_len > SEGMENT else 0


def array_sizes(limits: StepLimits) -> dict[str, int]:
    narrow = limits.tokens + most_parts(limits.tokens, limits.layout.max_model_len)
    wide = limits.tokens // WIDE.tokens + limits.sequences
    return {"narrow": 1 + _ITEM_WORDS * narrow, "wide": 1 + _ITEM_WORDS * wide, "first_parts": limits.tokens}


def plan_attention(step: StepArrays) -> AttentionWork:
    counts = np.diff(step.sequence_starts)
    is_narrow = np.repeat(counts <= _MOST_NARROW_TOKENS, counts)

    segments = np.where(is_narrow & (step.positions >= SEGMENT), step.positions // SEGMENT + 1, 0)
    segments[segments.cumsum() > _MOST_PARTS] = 0
    first_parts = np.where(segments > 0, segments.cumsum() - segments, -1).astype(np.int32)
    split, whole = np.repeat(np.arange(len(segments)), segments), np.flatnonzero(is_narrow & (segments == 0))
    own_segments = np.concatenate([np.arange(len(split)) - first_parts[split], np.full(len(whole), -1)])
    narrow = _items(step, np.concatenate([split, whole]), 1, own_segments)

    left = np.repeat(step.sequence_starts[1:], counts) - np.arange(len(is_narrow))  # To its sequence's end.
    runs = np.flatnonzero(~is_narrow & ((np.repeat(counts, counts) - left) % WIDE.tokens == 0))
    runs = runs[np.argsort(-step.positions[runs], kind="stable")]  # The longest first, so that none ends the step late.
    return AttentionWork(narrow, _items(step, runs, np.minimum(left[runs], WIDE.tokens), -1), first_parts, len(split))


def _items(
    step: StepArrays, tokens: NDArray[np.intp], counts: int | NDArray[np.intp], segments: int | NDArray[np.intp]
) -> NDArray[np.int32]:
    words = np.empty(1 + _ITEM_WORDS * len(tokens), np.int32)
    words[0] = len(tokens)
    for column, values in enumerate((tokens, counts, step.slots[tokens], step.positions[tokens], segments), 1):
        words[column::_ITEM_WORDS] = values
    return words
