"""Tells a slow child from a dead one: by its heartbeats, and by whether it uses a processor or a disk."""

import contextlib
import math
import time
from typing import NamedTuple

import psutil

from ...protocol import report_pb2

_PATIENCE_AT_START = 5
# How long a process may compute with nothing to show for it. A native call can keep its heart from beating.
_LEAST_BUSY_SECONDS_SERVING, _LEAST_BUSY_SECONDS_STARTING = 60, 600
_BUSY_SHARE, _BUSY_SECONDS = 0.03, 0.05  # Threads that only wait use less of a core than this.
_SECONDS_BETWEEN_LOOKS = 0.5


class Usage(NamedTuple):
    cpu_seconds: float = 0
    disk_bytes: int = 0
    is_stopped: bool = False


def usage_of(pid: int) -> Usage:
    with contextlib.suppress(psutil.Error):
        process, disk_bytes = psutil.Process(pid), 0
        with contextlib.suppress(AttributeError, ValueError, RuntimeError, psutil.Error):  # Not every kernel counts.
            counters = process.io_counters()
            disk_bytes = counters.read_bytes + counters.write_bytes
        return Usage(sum(process.cpu_times()[:4]), disk_bytes, process.status() == psutil.STATUS_STOPPED)
    return Usage()


def too_slow(seconds: float) -> str:
    return f"it has made no progress for {seconds:g} s"


class Vigil:
    """Its clock runs only while it is asked, so a parent that was itself suspended blames nobody."""

    def __init__(self) -> None:
        self.beat = report_pb2.Heartbeat()
        self._now = self._heard = self._moved = self._worked = 0.0
        self._looked, self._usage = time.monotonic(), Usage()
        self._cpu_seconds = 0.0  # When it last counted as at work.

    def hear(self, beat: report_pb2.Heartbeat) -> None:
        if beat.waiting or (beat.phase, beat.progress) != (self.beat.phase, self.beat.progress):
            self._moved = self._now
        self.beat, self._heard = beat, self._now

    def look(self, pid: int, timeout: float, is_ready: bool, may_wait: bool) -> str | None:
        """Why the process counts as hung, if it does."""
        if (seconds := time.monotonic() - self._looked) < _SECONDS_BETWEEN_LOOKS:
            return None
        self._looked += seconds
        return self.judge(min(seconds, 2 * _SECONDS_BETWEEN_LOOKS), usage_of(pid), timeout, is_ready, may_wait)

    def judge(self, seconds: float, usage: Usage, timeout: float, is_ready: bool, may_wait: bool) -> str | None:
        self._now += seconds
        if is_ready or may_wait:  # A service's own watchdog sees whether its work moves.
            self._moved = self._heard
        elif usage.disk_bytes != self._usage.disk_bytes:
            self._moved = self._now
        idle = self._now - self._worked
        if usage.cpu_seconds - self._cpu_seconds > _BUSY_SECONDS + _BUSY_SHARE * idle or self._moved > self._worked:
            self._worked, self._cpu_seconds, idle = self._now, usage.cpu_seconds, 0
        self._usage, still = usage, self._now - self._moved

        if usage.is_stopped and min(idle, still) >= timeout:
            return f"it has been suspended for {timeout:g} s, by a signal or a debugger"
        limit = timeout if is_ready else _PATIENCE_AT_START * timeout
        if min(idle, still) >= limit:
            return f"{too_slow(limit)}, and uses no processor"
        least = _LEAST_BUSY_SECONDS_SERVING if is_ready else _LEAST_BUSY_SECONDS_STARTING
        return too_slow(math.floor(still)) if still >= max(4 * limit, least) else None
