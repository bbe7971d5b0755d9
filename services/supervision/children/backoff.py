"""Exponential backoff between the restarts of a service."""

_FIRST_SECONDS, _LONGEST_SECONDS = 0.5, 30
_SECONDS_TO_RESET = 60
_MOST_FAILED_STARTS = 5


class Backoff:
    def __init__(self) -> None:
        self._delay, self._failed_starts = 0.0, 0

    def next_delay(self, seconds_served: float | None) -> float | None:
        """`seconds_served` is None if the service never got ready. Returns None when it is time to give up."""
        self._failed_starts = self._failed_starts + 1 if seconds_served is None else 0
        if (seconds_served or 0) >= _SECONDS_TO_RESET:
            self._delay = 0
        self._delay = min(max(2 * self._delay, _FIRST_SECONDS), _LONGEST_SECONDS)
        return self._delay if self._failed_starts < _MOST_FAILED_STARTS else None
