"""N-gram lookup: where a sequence's last tokens have occurred before, what followed them then is the draft."""

import itertools
import operator
import sys
from dataclasses import dataclass

from ..engine.sequence import Sequence
from .speculator import Drafter, Mean

_LONGEST_TOLD_APART = 24


@dataclass(slots=True)
class _Match:
    tokens: list[int]  # The sequence's own list.
    text: str = ""  # A character for each of them so far, since Python searches text quickly.
    source: int = 0  # The position of the token that is expected next.
    length: int = 0  # How many tokens before it are like the last ones. 0: none is expected.


class Lookup(Drafter):
    """It learns how far to trust a match of each length from every token that follows one, drafted or not."""

    def __init__(self, lengths: range, most_tokens: int) -> None:
        self._lengths, self._most_tokens = lengths, most_tokens
        self._matches: dict[int, _Match] = {}  # By slot.
        self._hits = [Mean(length / (length + 2), 4, 100) for length in range(_LONGEST_TOLD_APART + 1)]

    def chances(self, sequence: Sequence, may_invest: bool) -> list[float]:
        match = self._matches.get(sequence.slot)
        if match is None or match.tokens is not sequence.tokens:
            match = self._matches[sequence.slot] = _Match(sequence.tokens)
        self._follow(match)
        if not match.length:
            return []
        each = (self._hits[min(match.length + ahead, _LONGEST_TOLD_APART)].value for ahead in range(self._most_tokens))
        return list(itertools.accumulate(each, operator.mul))

    def draft(self, drafts: list[tuple[Sequence, list[int]]]) -> None:
        for sequence, draft in drafts:
            source = self._matches[sequence.slot].source
            # A match that runs into the sequence's end is a loop, which goes round again.
            draft[:] = itertools.islice(itertools.cycle(sequence.tokens[source : source + len(draft)]), len(draft))

    def _follow(self, match: _Match) -> None:
        tokens, new = match.tokens, match.tokens[len(match.text) :]
        match.text += "".join([chr(token % sys.maxunicode) for token in new])
        for token in new:
            if not match.length:
                break
            is_right = tokens[match.source] == token
            self._hits[min(match.length, _LONGEST_TOLD_APART)].add(is_right)
            match.source, match.length = match.source + 1, (match.length + 1) * is_right
        if new and not match.length:
            self._search(match)

    def _search(self, match: _Match) -> None:
        """The latest of the longest matches."""
        text = match.text
        for length in self._lengths:
            if (start := text.rfind(text[-length:], 0, -1)) < 0:
                break
            match.source, match.length = start + length, length
        most = min(match.source, _LONGEST_TOLD_APART)
        while 0 < match.length < most and text[match.source - match.length - 1] == text[-match.length - 1]:
            match.length += 1
