"""Hang detection for a child process. Its time limit depends on what the operating system says that it is doing."""

import contextlib
import math
from typing import NamedTuple

import psutil

from ...common.lifecycle.hang_detector import HangDetector, limit_at_start, no_progress
from ...common.lifecycle.heartbeat import HEARTBEAT_SECONDS

# A process that computes gets this many times the usual limit, and at least these seconds. A long call into compiled
# code can keep it from sending heartbeats.
_BUSY_FACTOR = 4
_LEAST_BUSY_SECONDS_SERVING, _LEAST_BUSY_SECONDS_STARTING = 60, 600
# Threads that only wait still use a little processor time: less than this share of a core, plus these seconds.
_IDLE_SHARE, _IDLE_SECONDS = 0.03, 0.05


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


class ProcessMonitor:
    def __init__(self) -> None:
        self.detector = HangDetector()
        self._disk_bytes = 0
        self._idle_for = 0.0  # Seconds since the process last computed or made progress.
        self._cpu_seconds = 0.0  # Its processor time at that moment.

    def tick(self, usage: Usage, timeout: float, is_ready: bool) -> str | None:
        """Call this every HEARTBEAT_SECONDS. Returns why the process counts as hung, if it does."""
        detector = self.detector
        detector.tick()
        self._follow(usage, is_ready)
        limit = timeout if is_ready else limit_at_start(timeout)
        if usage.is_stopped and self._idle_for >= timeout and detector.check(timeout):
            return f"it has been suspended for {timeout:g} s, by a signal or a debugger"
        if self._idle_for >= limit and detector.check(limit):
            return f"{no_progress(limit)}, and uses no processor"
        least = _LEAST_BUSY_SECONDS_SERVING if is_ready else _LEAST_BUSY_SECONDS_STARTING
        if detector.check(max(_BUSY_FACTOR * limit, least)):
            return no_progress(math.floor(detector.stalled_for))
        return None

    def _follow(self, usage: Usage, is_ready: bool) -> None:
        if usage.disk_bytes != self._disk_bytes and not is_ready:  # A start may spend minutes reading a slow disk.
            self.detector.note_progress()
        self._disk_bytes = usage.disk_bytes
        self._idle_for += HEARTBEAT_SECONDS
        has_computed = usage.cpu_seconds - self._cpu_seconds > _IDLE_SECONDS + _IDLE_SHARE * self._idle_for
        if has_computed or self.detector.stalled_for < self._idle_for:
            self._idle_for, self._cpu_seconds = 0, usage.cpu_seconds
