"""Counts an answer's reasoning tokens, for both `thinking_token_budget` and the usage."""

from collections import deque

from ...protocol.grammar_pb2 import ReasoningMarkers

_BLANKS = b" \t\r\n"


class ReasoningSpan:
    """It reads bytes, as the parsers do, since a marker may be several tokens or a part of one."""

    def __init__(self, markers: ReasoningMarkers) -> None:
        self.is_open, self.is_over = markers.is_open, False
        self.tokens = 0  # Those that begin after the start, and before the end.
        self._start, self._end = markers.start, markers.end
        self._head: bytes | None = b""  # The answer so far, while it may still be the start marker.
        self._tail = b""
        self._lengths = deque[int](maxlen=len(markers.end) + 1)  # Of the last tokens that were counted.

    def push(self, token_bytes: bytes) -> None:
        if self.is_over:
            return
        if self.is_open:
            self.tokens += 1
            self._lengths.append(len(token_bytes))
        if self._head is not None:
            token_bytes = self._read_start(self._head + token_bytes, token_bytes)
        if self.is_open:
            self._read_end(self._tail + token_bytes)

    def _read_start(self, head: bytes, token_bytes: bytes) -> bytes:
        """Return what the token adds to the reasoning."""
        head = head.lstrip(_BLANKS)
        if head.startswith(self._start):
            self._head, self._tail, self.is_open, self.tokens = None, b"", True, 0
            self._lengths.clear()
            return head.removeprefix(self._start)
        self._head = head if self._start.startswith(head) else None
        self.is_over = self._head is None and not self.is_open
        return token_bytes

    def _read_end(self, text: bytes) -> None:
        if (place := text.find(self._end)) < 0:
            self._tail = text[-len(self._end) :]
            return
        self.is_open, self.is_over, past = False, True, len(text) - place
        while self._lengths and (past := past - self._lengths.pop()) >= 0:
            self.tokens -= 1
