"""Combines a grammar, `bad_words`, `min_tokens` and a thinking budget into the mask for an answer's next token.

A mask depends only on the request and the answer so far, so any worker can go on from the tokens alone. Every rule must
allow a token. A stop token is allowed only where the grammar accepts. When the rules leave nothing, the answer ends if
its grammar accepts it, and else the request fails.
"""

import contextlib
import copy
import time
from collections.abc import Collection, Sequence

import numpy as np

from ...common.errors import RequestError
from ...common.units import ceil_div
from ...protocol.common_pb2 import Sampling
from ..backends.slot_table import mask_of
from ..engine.step import Mask
from .bad_words import BadWords
from .budget import Budget
from .grammar import Follower


class Guide:
    def __init__(
        self,
        sampling: Sampling,
        vocab_size: int,
        stop_ids: Collection[int],
        bad_words: BadWords | None = None,
        follower: Follower | None = None,
        budget: Budget | None = None,
        allowed: "Mask | None" = None,
    ) -> None:
        self._vocab_size, self._min_tokens, self._follower = vocab_size, sampling.min_tokens, follower
        self._budget, self._length = budget, 0
        self._bad_words = bad_words if bad_words and bad_words.has_longer_ones else None
        self._begun_words: list[bytes] = []
        self._all = np.packbits(np.arange(ceil_div(vocab_size, 32) * 32) < vocab_size, bitorder="little").view(np.int32)
        self._stops = mask_of(stop_ids, vocab_size)
        if sampling.allowed_token_ids:
            allowed = mask_of(sampling.allowed_token_ids, vocab_size)
        # Each rule has the name of its field.
        self._fixed: list[tuple[str, Mask]] = [] if allowed is None else [("allowed_token_ids", allowed)]
        if bad_words and bad_words.single_tokens:
            self._fixed.append(("bad_words", ~mask_of(bad_words.single_tokens, vocab_size)))

    @property
    def settled(self) -> bool:
        """Whether the next mask is also every later one."""
        return not (self._follower or self._bad_words or self._budget) and self._length >= self._min_tokens

    def advance(self, tokens: Sequence[int]) -> bool:
        """Return whether these tokens complete the grammar."""
        self._length += len(tokens)
        if self._bad_words:
            self._begun_words = self._bad_words.advance(self._begun_words, tokens)
        if self._budget and not self._budget.advance(tokens):
            self._budget = None
        return bool(self._follower and self._follower.advance(tokens))

    def prepare(self) -> None:
        """Do the slow part of `next_mask` now."""
        if self._follower:
            self._follower.prepare()

    def next_mask(self) -> "Mask | None":
        """None if the answer must end here. Raises RequestError if it can neither end nor go on."""
        follower, rules = self._follower, []
        accepts = bool(follower and follower.accepts)
        if follower:
            grammar = self._grammar_mask(follower)
            rules.append(("structured_output", grammar | self._stops if accepts else grammar))
            if not accepts:
                rules.append(("stop_token_ids", ~self._stops))
        if self._budget and (token := self._budget.forced) is not None:
            forced = mask_of([token], self._vocab_size)
            if not follower or (forced & grammar).any():  # A grammar delays it until a character is whole.
                return forced
        rules += self._fixed
        if self._length < self._min_tokens:
            rules.append(("min_tokens", ~self._stops))
        if self._bad_words and (banned := self._bad_words.banned(self._begun_words)):
            rules.append(("bad_words", ~mask_of(banned, self._vocab_size)))
        mask = self._all
        for count, (field, rule) in enumerate(rules):
            if (mask := mask & rule).any():
                continue
            if accepts:
                return None
            others = dict.fromkeys(name for name, _ in rules[:count] if name not in (field, "stop_token_ids"))
            beside = f"together with {' and '.join(others)}, " * bool(others)
            raise RequestError(field, f"{beside}it leaves no token to choose after {self._length} of the answer")
        return mask

    @property
    def looks_ahead(self) -> bool:
        return not self._follower or self._follower.rolls_back

    def masks_along(self, mask: Mask, draft: list[int], deadline: float) -> "list[Mask]":
        """Given the next mask: that after each draft token, for as long as the answer could go on that way.

        It stops early at `deadline`, which is by time.monotonic. The guide stays where it is.
        """
        ahead, masks = copy.copy(self), [mask]
        ahead._budget = self._budget and self._budget.fork()
        fork = self._follower.fork() if self._follower else contextlib.nullcontext()
        with fork as ahead._follower, contextlib.suppress(RequestError):
            for token in draft:
                is_allowed = token < self._vocab_size and (masks[-1] & ~self._stops)[token // 32] >> token % 32 & 1
                if not is_allowed or time.monotonic() > deadline or ahead.advance([token]):
                    break
                if (following := ahead.next_mask()) is None:
                    break
                masks.append(following)
        return masks[1:]

    def _grammar_mask(self, follower: Follower) -> Mask:
        if (forbidden := follower.forbidden) is not None:
            return ~mask_of(forbidden, self._vocab_size)
        mask, width = follower.mask(), len(self._all)
        return mask[:width] if len(mask) >= width else np.pad(mask, (0, width - len(mask)))
