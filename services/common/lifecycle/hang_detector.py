"""Tells slow work from hung work, by one rule: work hangs once it has shown no progress for its time limit.

A heartbeat shows progress if it differs from the one before, or if it says that the work is idle or waiting. Silence
shows none. The rule has four users, which differ only in their limits and in what they do about a hang:

- a parent, for each child process (supervision/children/monitor.py)
- a service, for its own threads (liveness.py)
- a router, for the workers and tokenizers, whose frames count as progress (router/peers/link.py)
- machine 0, for the ranks and machines of its group (worker/parallel/membership/roster.py)

Time is counted in ticks and not read from a clock. An observer that was itself suspended misses its ticks, and so
does not blame anyone for the gap.
"""

import enum
import time
from collections.abc import Sequence

from ...protocol.report_pb2 import Heartbeat
from ..errors import Diagnosis
from .heartbeat import HEARTBEAT_SECONDS, STARTING, WORKING

_START_FACTOR = 5


class Hang(enum.Enum):
    SILENT = enum.auto()  # No heartbeat arrives: the process is frozen, or the link to it is down.
    STALLED = enum.auto()  # Heartbeats arrive, but show no progress.


class HangDetector:
    """One thread calls `tick` every HEARTBEAT_SECONDS. Another thread may call `hear`."""

    def __init__(self) -> None:
        self.heartbeat = Heartbeat(phase=STARTING, activity=WORKING)  # The latest.
        self._now = self._heard_at = self._progressed_at = 0.0

    @property
    def silent_for(self) -> float:
        return self._now - self._heard_at

    @property
    def stalled_for(self) -> float:
        return self._now - self._progressed_at

    def hear(self, heartbeat: Heartbeat) -> bool:
        """Returns whether the heartbeat differs from the one before."""
        has_changed = _position(heartbeat) != _position(self.heartbeat)
        self.heartbeat, self._heard_at = heartbeat, self._now
        if has_changed or heartbeat.activity != WORKING:
            self.note_progress()
        return has_changed

    def note_progress(self) -> None:
        """Count progress that the observer has seen in some other way, such as reads from a disk."""
        self._progressed_at = self._now

    def tick(self) -> None:
        self._now += HEARTBEAT_SECONDS

    def check(self, limit: float) -> Hang | None:
        if self.stalled_for < limit:
            return None
        return Hang.SILENT if self.silent_for >= limit else Hang.STALLED


class Ticker:
    """Paces the ticks of a loop that wakes at irregular times. It does not catch up on ticks that it has missed."""

    def __init__(self) -> None:
        self._due_at = time.monotonic() + HEARTBEAT_SECONDS

    def is_due(self) -> bool:
        if (now := time.monotonic()) < self._due_at:
            return False
        self._due_at = max(self._due_at + HEARTBEAT_SECONDS, now)
        return True


def limit_at_start(timeout: float) -> float:
    """A process gets longer while it starts, since importing a library can keep all its other threads from running."""
    return _START_FACTOR * timeout


def no_progress(seconds: float) -> str:
    return f"it has made no progress for {seconds:g} s"


def fix_for_hang(flag: str) -> str:
    return f"start again; if its work really takes that long, raise {flag}"


def explain_hang(who: str, phase: str, because: str, flag: str, stack: Sequence[str] = ()) -> Diagnosis:
    return Diagnosis(f"{who} hangs", where=phase, because=because, fix=fix_for_hang(flag), details=stack)


def _position(heartbeat: Heartbeat) -> tuple[object, ...]:
    return heartbeat.phase, heartbeat.activity, heartbeat.progress, heartbeat.steps
