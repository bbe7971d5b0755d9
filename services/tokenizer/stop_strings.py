"""Finds a stop string in text that arrives in pieces."""

from collections.abc import Sequence


class StopMatcher:
    """Holds back only what could still become a stop string.

    The answer ends with the stop string that is completed first, and of those the longest, so the result does not
    depend on where the pieces were cut.
    """

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops, self._include_stop = tuple(stops), include_stop
        self._held = ""

    def push(self, piece: str) -> tuple[str, bool]:
        """Return the text that is now safe to send, and whether a stop string was met."""
        text = self._held + piece
        if matches := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            end, start = min(matches)
            self._held = ""
            return text[: end if self._include_stop else start], True
        safe = min(_start_of_partial(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe], False

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def _start_of_partial(text: str, stop: str) -> int:
    """Where the longest end of `text` that begins `stop` starts."""
    start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
