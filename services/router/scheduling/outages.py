"""Tracks how long the router has been without each kind of worker or tokenizer."""

import math
import time


class Outages:
    """A kind is a fingerprint. Requests wait up to `timeout` seconds for one that has gone to come back."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._deadlines: dict[str, float] = {}  # Infinite while the kind is present.

    def note_present(self, kinds: set[str]) -> None:
        """`kinds` are all that are present now. An outage begins for any other that was present until now."""
        now = time.monotonic()
        self._deadlines = {kind: min(due, now + self._timeout) for kind, due in self._deadlines.items() if due > now}
        self._deadlines |= dict.fromkeys(kinds, math.inf)

    def has_timed_out(self, kind: str) -> bool:
        """It is also true of a kind that was never present, since there is nothing to wait for."""
        return self._deadlines.get(kind, -math.inf) <= time.monotonic()
