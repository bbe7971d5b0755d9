"""Finds a grammar's costly masks before its answer starts, by following it with random tokens.

The first mask says little: `"a" /(.{1,300} ?){1,300}/` is free for one token, and then takes ever longer. A worker's
limits are several times these (`worker/guidance/matcher.py`), since real answers go where these samples do not.
"""

import random
import re
from collections.abc import Iterator, Sequence

from llguidance import LLMatcher, LLParserLimits

# For one mask. An object takes several items in a row for each optional property.
LIMITS = LLParserLimits(
    step_lexer_fuel=1_000_000, step_max_items=250_000, max_items_in_row=20_000, verbose_errors=False
)
_MOST_ANSWERS = 3  # For each pattern. An answer that ends early leaves its turns to the next.
# What is chosen at each turn: "." is any token, and "!" is punctuation. Any tokens run deep into one string, and
# punctuation moves on to the next.
_PATTERNS = ("." * 24, ("!" * 3 + "." * 12) * 4)
_OVER_A_LIMIT = re.compile(r"too many|items; max is", re.IGNORECASE)
_NONZERO = re.compile(rb"[^\0]")


def fault_of(matcher: LLMatcher) -> str:
    return matcher.get_error().removesuffix("<non-verbose/>").strip()


class Sampler:
    """Its choices are seeded, so a grammar's verdict is the same every time."""

    def __init__(self, token_bytes: Sequence[bytes], eos: int) -> None:
        self._eos = eos
        self._quotes = [token for token, text in enumerate(token_bytes) if text == b'"']
        self._marks = [token for token, text in enumerate(token_bytes) if len(text) == 1 and text in b"',:;()[]{}<>\n"]

    def find_costly_mask(self, start: LLMatcher) -> str:
        """Return what is wrong with the grammar, or an empty string."""
        chance = random.Random(0)
        for turns in map(iter, _PATTERNS):
            for _ in range(_MOST_ANSWERS):
                if _OVER_A_LIMIT.search(fault := self._follow(start.deep_copy(), turns, chance)):
                    return f"choosing a token would take too long, part of the way through an answer ({fault})"
        return ""

    def _follow(self, matcher: LLMatcher, turns: Iterator[str], chance: random.Random) -> str:
        """Return llguidance's error, which may only mean that these choices led to a dead end."""
        for turn in turns:
            matcher.consume_tokens(matcher.compute_ff_tokens())
            mask = bytearray(matcher.compute_bitmask())
            mask[self._eos // 8] &= ~(1 << self._eos % 8)
            token = (self._punctuation if turn == "!" else self._any_token)(mask, chance)
            if token is None or not matcher.consume_token(token) or matcher.is_stopped():
                break
        return fault_of(matcher)

    def _any_token(self, mask: bytearray, chance: random.Random) -> int | None:
        if not (found := _NONZERO.search(mask, chance.randrange(len(mask))) or _NONZERO.search(mask)):
            return None
        first = 8 * found.start()
        return chance.choice([token for token in range(first, first + 8) if _allows(mask, token)])

    def _punctuation(self, mask: bytearray, chance: random.Random) -> int | None:
        for tokens in (self._quotes, self._marks):
            if allowed := [token for token in tokens if _allows(mask, token)]:
                return chance.choice(allowed)
        return self._any_token(mask, chance)


def _allows(mask: bytearray, token: int) -> bool:
    return bool(mask[token // 8] >> token % 8 & 1)
