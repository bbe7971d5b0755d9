"""What a member of the group says of itself in each pulse."""

from collections.abc import Callable

from ...common.lifecycle import heartbeat
from ...protocol import group_pb2

PULSE_SECONDS = 0.25
IDLE, WORKING, WAITING = group_pb2.ACTIVITY_IDLE, group_pb2.ACTIVITY_WORKING, group_pb2.ACTIVITY_WAITING
STARTING, SERVING = heartbeat.STARTING, heartbeat.SERVING
CONNECTING, PROBING = "connecting the ranks", "probing the links"


class PeerLost(Exception):
    """An exchange with another rank failed. That is usually the echo of a cause which someone else knows better."""


class Vitals:
    """One thread writes, and the pulse's thread reads. Inside `with vitals`, the member waits for others."""

    def __init__(self) -> None:
        self.phase, self.activity = STARTING, WORKING
        self._waits = 0  # They may nest.
        self.progress = self.steps = 0
        self.more_progress: Callable[[], int] = lambda: 0

    def __enter__(self) -> None:
        self._waits += 1

    def __exit__(self, *_: object) -> None:
        self._waits -= 1
        self.progress += 1

    def pulse(self) -> group_pb2.Pulse:
        progress, activity = self.progress + self.more_progress(), WAITING if self._waits else self.activity
        return group_pb2.Pulse(phase=self.phase, activity=activity, progress=progress, steps=self.steps)
