"""The supervisor of a `tokenyard worker` that runs alone. A process that crashes or freezes cannot say so itself.

It forks the worker, prints its reports, and explains its end. Restarting is left to systemd or Kubernetes.
"""

import os
import queue
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from ..protocol import report_pb2
from .children.child import POLL_SECONDS, Child, Events
from .children.launching import Launched, Streams
from .console.service_console import ServiceConsole


def supervise_worker(console: ServiceConsole, hang_timeout: float, run: Callable[[int], NoReturn]) -> NoReturn:
    """Call `run` in a forked child, with the descriptor of its channel. This process must have no other thread yet."""

    def fork(streams: Streams) -> Launched:
        if pid := os.fork():
            return Launched(pid, lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os.setpgid(0, 0)
        streams.adopt()
        run(streams.channel)

    events: Events = queue.Queue()
    child = Child("worker", events, fork)
    child.permit_loading()
    forwarded: list[int] = []

    def forward(number: int, _: object) -> None:
        forwarded.append(signal.SIGTERM if number == signal.SIGTERM else signal.SIGKILL)  # Ctrl-C waits for nothing.
        child.send_signal(forwarded[-1])

    signal.signal(signal.SIGINT, forward)
    signal.signal(signal.SIGTERM, forward)
    diagnosis = _follow(child, events, console, 2 * hang_timeout)  # The worker's own liveness check waits as long.
    if not diagnosis and child.status and -child.status not in forwarded:
        diagnosis = child.explain_death().message
    if diagnosis:
        console.show(report_pb2.Report(diagnosis=diagnosis))
    console.display.close()
    sys.exit(1 if diagnosis else 0)


def _follow(child: Child, events: Events, console: ServiceConsole, timeout: float) -> report_pb2.Diagnosis | None:
    """Print the child's reports until it has ended. Its first diagnosis is returned, so that it can be printed last."""
    diagnosis = None
    while True:
        if why := child.poll(timeout):
            diagnosis = diagnosis or child.explain_hang(why, "--hang-timeout").message
            child.kill()
        try:
            _, report = events.get(timeout=POLL_SECONDS)
        except queue.Empty:
            continue
        if report is None:
            return diagnosis
        if report.HasField("ready"):
            child.ready = report.ready
        if report.HasField("diagnosis"):
            diagnosis = diagnosis or report.diagnosis
        else:
            console.show(report)
