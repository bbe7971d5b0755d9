"""The parent of a worker that runs alone. A process that crashes, is killed or freezes cannot say so itself."""

import os
import queue
import signal
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from ..protocol import report_pb2
from .children.child import Child, Events, Streams
from .console.service_console import Terminal

_SECONDS_BETWEEN_LOOKS = 0.1


def keep(name: str, terminal: Terminal, hang_timeout: float, run: Callable[[int], NoReturn]) -> NoReturn:
    """Call `run` in a forked child, with the pipe for its reports. This process must have no thread yet."""

    def fork(_: Sequence[str], streams: Streams) -> tuple[int, Callable[[], int]]:
        if pid := os.fork():
            return pid, lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        os.setpgid(0, 0)
        streams.adopt()
        run(streams.reports)

    events: Events = queue.SimpleQueue()
    child, diagnosis = Child(name, (), events, fork), None
    passed_on: list[int] = []

    def stop(number: int, _: object) -> None:
        passed_on.append(signal.SIGTERM if number == signal.SIGTERM else signal.SIGKILL)  # Ctrl-C waits for nothing.
        child.send_signal(passed_on[-1])

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    while True:
        if why := child.look(2 * hang_timeout):  # As long as its own watchdog waits.
            diagnosis = diagnosis or child.explain_hang(why, "--hang-timeout").message
            child.kill()
        try:
            report = events.get(timeout=_SECONDS_BETWEEN_LOOKS)[1]
        except queue.Empty:
            continue
        if report is None:
            break
        if report.HasField("ready"):
            child.ready = report.ready
        if report.HasField("diagnosis"):
            diagnosis = diagnosis or report.diagnosis
        else:
            terminal.show(report)

    if not diagnosis and child.status and -child.status not in passed_on:
        diagnosis = child.explain_death().message
    if diagnosis:
        terminal.show(report_pb2.Report(diagnosis=diagnosis))
    terminal.display.close()
    sys.exit(1 if diagnosis else 0)
