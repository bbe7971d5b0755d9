"""The main thread of a router, tokenizer, worker or rank. It sends heartbeats, takes signals, and ends the process.

The service itself runs on another thread, so that a signal is handled at once, even during a long call into compiled
code. SIGTERM first runs the hooks given to `shutdown.before_exit`. SIGINT, and the end of the parent, wait for nothing.
"""

import contextlib
import faulthandler
import logging
import os
import queue
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

from ..common.errors import Diagnosis
from ..common.lifecycle import shutdown
from ..common.lifecycle.channel import Parent
from ..common.lifecycle.heartbeat import HEARTBEAT_SECONDS, heart
from ..common.lifecycle.reporter import Reporter
from ..common.lifecycle.shutdown import Ending
from ..common.settings.router import RouterSettings
from ..common.settings.shared import ServiceSettings
from ..protocol import report_pb2
from .children.launching import signal_when_parent_ends
from .children.postmortem import explain_exception
from .console.log_writer import unblock_stderr
from .console.service_console import ServiceConsole
from .worker_supervisor import supervise_worker

Service = Callable[[Reporter], None]


def run_service(name: str, where: RouterSettings | ServiceSettings, service: Service, channel: int | None) -> NoReturn:
    """Run `service` until it fails or is told to stop. `channel` is given if this process is a child of `serve`."""
    if where.log_format == "json":
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Its C++ writes a line of plain text for each bad handshake.
    if channel is not None:
        run_as_child(name, service, Parent(channel))
    console = ServiceConsole(name, where)
    if name == "worker":
        supervise_worker(console, where.hang_timeout, lambda channel: run_as_child(name, service, Parent(channel)))
    unblock_stderr()
    status = _run(name, service, Reporter(console.show), has_parent=False)
    console.display.close()
    os._exit(status)


def run_as_child(name: str, service: Service, parent: Parent) -> NoReturn:
    """Run `service` with its reports and heartbeats going to `parent`, which this process does not outlive."""
    signal_when_parent_ends(signal.SIGKILL)
    heart.listener = parent.send
    status = _run(name, service, Reporter(parent.send, parent.load_permit), has_parent=True)
    with contextlib.suppress(BrokenPipeError):
        sys.stdout.flush()  # What a library printed belongs in the parent's log file.
    os._exit(status)


def enable_stack_dumps() -> None:
    """Print every thread's stack to stderr on a crash, and on SIGUSR1. This works even while Python hangs."""
    faulthandler.enable(2)
    faulthandler.register(signal.SIGUSR1, 2)


def _run(name: str, service: Service, reporter: Reporter, has_parent: bool) -> int:
    """Returns the exit status."""
    enable_stack_dumps()
    logging.basicConfig(handlers=[_LibraryLog(reporter)])
    logging.captureWarnings(True)

    def start(work: Callable[[], None]) -> None:
        """Run `work` on a thread. The process ends when it returns or raises."""

        def run() -> None:
            try:
                work()
                shutdown.requests.put(Ending.AT_ONCE)
            except BaseException as error:
                shutdown.requests.put(explain_exception(f"the {name}", heart.phase, error, reporter))

        threading.Thread(target=run, name=name, daemon=True).start()

    def serve() -> None:
        heart.thread = threading.get_ident()
        heart.beat()
        service(reporter)

    signal.signal(signal.SIGINT, lambda *_: shutdown.requests.put(Ending.AT_ONCE))
    signal.signal(signal.SIGTERM, lambda *_: shutdown.requests.put(Ending.GRACEFUL))
    start(serve)
    if has_parent:
        start(_wait_for_stdin_to_close)
    if (ending := _beat_until_asked_to_end()) is Ending.GRACEFUL:
        start(shutdown.run_hooks)
        while (ending := _beat_until_asked_to_end()) is Ending.GRACEFUL:  # Both its parent and systemd may send it.
            pass
    if isinstance(ending, Diagnosis):
        reporter.send(report_pb2.Report(diagnosis=ending.message))
        return 1
    return 0


def _beat_until_asked_to_end() -> Ending | Diagnosis:
    while True:
        with contextlib.suppress(queue.Empty):
            return shutdown.requests.get(timeout=HEARTBEAT_SECONDS)
        heart.beat()


def _wait_for_stdin_to_close() -> None:
    """The parent holds the other end and never writes to it. It closes even if the parent is killed."""
    with contextlib.suppress(ConnectionError):
        os.read(0, 1)


class _LibraryLog(logging.Handler):
    """Reports libraries' warnings as our own log lines. An exception's text is left out: it may quote a prompt."""

    def __init__(self, reporter: Reporter) -> None:
        super().__init__(logging.WARNING)
        self._reporter = reporter

    def emit(self, record: logging.LogRecord) -> None:
        error = record.exc_info[1] if record.exc_info else None
        message = record.getMessage().replace(str(error or ""), "").partition("\n")[0].rstrip(": ")
        if error:
            stack = reversed(traceback.extract_tb(error.__traceback__, limit=-4))
            message += f": {type(error).__name__}, at {', '.join(f'{each.filename}:{each.lineno}' for each in stack)}"
        self._reporter.log("error" if record.levelno >= logging.ERROR else "warning", message, logger=record.name)
