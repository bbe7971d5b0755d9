"""`bad_words`: the token that would complete one is never chosen."""

import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

_TOKEN_BYTES = 4


def _packed(tokens: Sequence[int]) -> bytes:
    return np.array(tokens, np.uint32).tobytes()


class BadWords:
    """It is immutable, so a request's choices share one. Each choice keeps `begun`: its suffixes that start a word."""

    def __init__(self, words: Iterable[Sequence[int]] = ()) -> None:
        self._endings: defaultdict[bytes, list[int]] = defaultdict(list)  # Last tokens, by what precedes them.
        for word in words:
            self._endings[_packed(word)[:-_TOKEN_BYTES]].append(word[-1])
        self.single_tokens = self._endings.pop(b"", [])
        self._starts = sorted(self._endings)
        self._longest = max(map(len, self._starts), default=0) // _TOKEN_BYTES

    @property
    def has_longer_ones(self) -> bool:
        return bool(self._starts)

    def advance(self, begun: list[bytes], tokens: Sequence[int]) -> list[bytes]:
        if len(tokens) >= self._longest:
            begun, tokens = [], tokens[len(tokens) - self._longest :]
        added = _packed(tokens)
        ends = [*(each + added for each in begun), *(added[at:] for at in range(0, len(added), _TOKEN_BYTES))]
        return list(filter(self._begins_one, ends))

    def banned(self, begun: list[bytes]) -> list[int]:
        return [token for each in begun for token in self._endings.get(each, ())]

    def _begins_one(self, tokens: bytes) -> bool:
        place = bisect.bisect_left(self._starts, tokens)
        return place < len(self._starts) and self._starts[place].startswith(tokens)
