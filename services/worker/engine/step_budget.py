"""What is left of a step, while the scheduler fills it.

A step has logits for only so many rows, by default one for each slot. Each running sequence is sure of one. Drafts, and
prompts whose logprobs are wanted, share the rest.

A token deep in a long prompt costs more than one at its start. While a long step would delay other sequences, a step
has fewer such tokens, so that it lasts about as long at any depth. Otherwise it may last a few times as long, which is
what a new request may then wait. A long prompt leaves up to half of a step to one that is short or more urgent, which
would otherwise wait for all of it.
"""

import math

from ..cache.manager import CacheManager
from .sequence import Sequence

_STRETCH_WHEN_ALONE = 4


class StepBudget:
    __slots__ = ("_crossover", "_stretch", "kept", "rows", "sequences", "tokens", "work")

    def __init__(self, tokens: int, rows: int, sequences: int, attention_crossover: int, is_shared: bool) -> None:
        """At the position `attention_crossover`, a token costs twice as much. With 0, all cost the same."""
        self.tokens, self.rows, self.sequences = tokens, rows, sequences
        self.work = float(tokens)  # For prompts, in tokens at the start of one.
        self.kept = 0  # What a long prompt has left for the first that waits.
        self._crossover, self._stretch = attention_crossover or math.inf, 1 if is_shared else _STRETCH_WHEN_ALONE

    def has_room_beside(self, sequences: int) -> bool:
        return bool(self.tokens and self.rows) and self.work >= 1 and sequences < self.sequences

    def take_chunk(self, position: int, count: int, decoding: int = 0, overtaking: int = 0) -> int:
        """How many of a prompt's `count` tokens to feed. If not all fit, it leaves some to those behind it."""
        cost = max((1 + position / self._crossover) / self._stretch, 1)
        if count <= min(self.tokens, self.work / cost):
            self.work -= count * cost
            return count
        own = self.tokens - min(overtaking + decoding, self.tokens // 2)
        count, self.work, self.kept = min(own, int((self.work - overtaking) / cost)), 0, overtaking
        return max(count, 1)

    def take_scores(self, sequence: Sequence, count: int, spared: int = 0) -> int:
        """Cut a chunk to the rows that there are for its prompt's logprobs, but for `spared` of them."""
        if not sequence.unscored:
            return count
        before = sequence.first_scoring - sequence.computed  # After preemption, these are scored already.
        count = min(count, before + 1 + max(self.rows - spared, 0))
        self.rows -= max(count - before - 1, 0)
        return count

    def take_draft(self, sequence: Sequence, cache: CacheManager, later: int) -> list[int]:
        """As much of its draft as fits in free blocks, and leaves a token for each of `later` sequences to decode."""
        draft, sequence.draft = sequence.draft, []
        if sequence.tokens_in_flight or not sequence.takes_drafts:
            return []
        positions = min(sequence.max_length - 1, cache.reach(sequence)) - len(sequence.tokens)
        spare_tokens = self.tokens - later - 1 - sequence.refed
        draft = draft[: max(min(spare_tokens, positions, self.rows), 0)]
        self.rows -= len(draft)
        return draft
