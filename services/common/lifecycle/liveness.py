"""A service's check for hangs in its own threads. It decides what the service answers to health probes."""

import asyncio
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

from ...protocol.report_pb2 import Heartbeat
from ..errors import Diagnosis
from . import shutdown
from .hang_detector import HangDetector, explain_hang, no_progress
from .heartbeat import HEARTBEAT_SECONDS, IDLE, SERVING, heart, thread_heartbeat


def start_liveness_check(
    name: str,
    timeout: float,
    sources: Sequence[Callable[[], Heartbeat]],
    set_hung: Callable[[bool], None] = lambda _: None,
    on_progress: Callable[[], None] = lambda: None,
) -> None:
    """Read a heartbeat from each source at every tick, on a new thread, and call `on_progress` if all show progress.

    After `timeout` without progress, `set_hung` is called with True. After twice that the service exits with a
    diagnosis, since there may be no liveness probe to end it.
    """
    detectors = [HangDetector() for _ in sources]

    def run() -> None:
        while True:
            time.sleep(HEARTBEAT_SECONDS)
            for detector, source in zip(detectors, sources, strict=True):
                detector.tick()
                detector.hear(source())
            slowest = max(detectors, key=lambda each: each.stalled_for)
            heart.thread = slowest.heartbeat.thread or heart.thread
            set_hung(slowest.check(timeout) is not None)
            if not slowest.stalled_for:
                on_progress()
            elif slowest.check(2 * timeout):
                return shutdown.requests.put(_diagnose(name, slowest))

    heart.activity = IDLE  # The start is over. From now on the parent only checks that heartbeats keep coming.
    threading.Thread(target=run, name="liveness", daemon=True).start()


async def check_event_loop(name: str, hang_timeout: float) -> None:
    """The liveness check of a service whose work is the running event loop. It never returns."""
    thread, turns = threading.get_ident(), 0
    start_liveness_check(name, hang_timeout, [lambda: thread_heartbeat(thread, turns)])
    while True:
        await asyncio.sleep(HEARTBEAT_SECONDS / 2)
        turns += 1


def _diagnose(name: str, detector: HangDetector) -> Diagnosis:
    frame = sys._current_frames().get(detector.heartbeat.thread)
    stack = traceback.extract_stack(frame, limit=3) if frame else []
    place = ", called from ".join(f"{each.name} ({Path(each.filename).name}:{each.lineno})" for each in stack[::-1])
    because = f"{no_progress(detector.stalled_for)}, in {place}"
    return explain_hang(f"the {name}", SERVING, because, "--hang-timeout on every service")
