"""How long requests have had to do without a kind of peer."""

import math
import time


class Absences:
    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._due_by: dict[str, float] = {}

    def note_present(self, kinds: set[str]) -> None:
        """These are here, and no others."""
        now = time.monotonic()
        self._due_by = {kind: min(due, now + self._patience) for kind, due in self._due_by.items() if due > now}
        self._due_by |= dict.fromkeys(kinds, math.inf)

    def is_too_long(self, kind: str) -> bool:
        """One that was never here is not waited for."""
        return self._due_by.get(kind, -math.inf) <= time.monotonic()
