"""Tells a busy service from a hung one, by whether its work moves."""

import asyncio
import sys
import threading
import time
import traceback
from collections.abc import Callable
from pathlib import Path

from ..errors import Diagnosis
from ..net.rpc import BEAT_SECONDS, InternalServer
from . import shutdown
from .heartbeat import heart

# The thread that is at work, with a value that changes as it gets on. None: there is nothing to do.
Mark = tuple[int, object] | None


def watch(
    name: str,
    server: InternalServer | None,
    timeout: float,
    *marks: Callable[[], Mark],
    beat: Callable[[], None] = lambda: None,
) -> None:
    """Call `beat` while the work of each of `marks` moves, or while there is none.

    After `timeout` at a standstill the service is neither live nor ready. After twice that it ends itself, for where
    no probe would end it. Time is counted in beats, so a process that was suspended does not blame its work.
    """

    def run() -> None:
        standstills: list[tuple[float, Mark]] = [(0.0, None)] * len(marks)
        while True:
            time.sleep(BEAT_SECONDS)
            standstills = [
                (still + BEAT_SECONDS if now is not None and now == last else 0.0, now)
                for (still, last), now in zip(standstills, (mark() for mark in marks), strict=True)
            ]
            still, now = max(standstills, key=lambda each: each[0])
            if now:
                heart.thread = now[0]
            if server:
                server.set_hung(still >= timeout)
            if not still:
                beat()
            elif now and still >= 2 * timeout:
                return shutdown.requests.put(_diagnose(name, now[0], still))

    threading.Thread(target=run, name="watchdog", daemon=True).start()


async def watch_loop(name: str, seconds: float) -> None:
    """For a service whose work is its event loop: it ends itself if that is held up for twice `seconds`."""
    thread, turns = threading.get_ident(), 0
    watch(name, None, seconds, lambda: (thread, turns))
    while True:
        await asyncio.sleep(BEAT_SECONDS / 2)
        turns += 1


def _diagnose(name: str, thread: int, seconds: float) -> Diagnosis:
    frame = sys._current_frames().get(thread)
    stack = traceback.extract_stack(frame, limit=3) if frame else []
    place = ", called from ".join(f"{each.name} ({Path(each.filename).name}:{each.lineno})" for each in stack[::-1])
    return Diagnosis(
        f"the {name} hangs",
        where="serving",
        because=f"it has made no progress for {seconds:g} s, in {place}",
        fix="start it again; if its work really takes that long, raise --hang-timeout on every service",
    )
