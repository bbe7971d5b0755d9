"""Finds a stop string in text that arrives in deltas."""

import bisect
import functools
from collections.abc import Sequence


@functools.lru_cache(16)
def _index(stops: tuple[str, ...]) -> tuple[list[str], dict[str, list[str]]]:
    """The stop strings sorted, and grouped by their last character. A request's choices share the result."""
    by_end: dict[str, list[str]] = {}
    for stop in stops:
        by_end.setdefault(stop[-1], []).append(stop)
    return sorted(stops), by_end


class StopMatcher:
    """Holds back only what could still become a stop string.

    The answer ends with the stop string that is completed first, and of those the longest, so the result does not
    depend on where the deltas were cut.
    """

    def __init__(self, stops: Sequence[str], include_stop: bool, free_tokens: int = 0) -> None:
        """A stop string that is completed within the first `free_tokens` does not count."""
        (self._stops, self._by_end), self._include_stop = _index(tuple(stops)), include_stop
        self._held, self._free_tokens = "", free_tokens
        self.met = ""  # The stop string that ended the answer.

    def push(self, delta: str) -> tuple[str, bool]:
        """Return the text that is now safe to send, and whether a stop string was met."""
        text = self._held + delta
        if self._free_tokens > 0:
            self._free_tokens -= 1
            return self.hold_end_of(text), False
        # A match must end in the new delta, or it would have been found before.
        possible = (stop for end in self._by_end.keys() & delta for stop in self._by_end[end])
        starts = ((text.find(stop, max(0, len(self._held) - len(stop) + 1)), stop) for stop in possible)
        if matches := [(start + len(stop), start) for start, stop in starts if start >= 0]:
            end, start = min(matches)
            self._held, self.met = "", text[start:end]
            return text[: end if self._include_stop else start], True
        return self.hold_end_of(text), False

    def hold_end_of(self, text: str) -> str:
        """Hold back as much of `text` as could begin a stop string, and return the rest."""
        # Text before the first possible start is sent and never tried again, so the cost is linear in the answer.
        safe = next(start for start in range(len(text) + 1) if self._begins_a_stop(text[start:]))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, text: str) -> bool:
        index = bisect.bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
