"""The life of one service's process: who hears from it, and how it ends."""

import contextlib
import faulthandler
import functools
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
from ..common.lifecycle import clearance, shutdown
from ..common.lifecycle.heartbeat import heart
from ..common.lifecycle.reporter import Reporter, write_report
from ..common.lifecycle.shutdown import Ending
from ..common.settings.router import RouterSettings
from ..common.settings.shared import ServiceSettings
from ..protocol import report_pb2
from .children.child import on_parents_end
from .children.postmortem import explain_exception
from .console.log_writer import unblock_stderr
from .console.service_console import Terminal
from .worker_supervisor import keep

_SECONDS_BETWEEN_LOOKS = 0.25  # The kernel may hand a signal to another thread, which would not wake the main one.


def run_service(
    name: str, where: RouterSettings | ServiceSettings, service: Callable[[Reporter], None], report_fd: int | None
) -> NoReturn:
    """Run `service` until it fails or is told to stop.

    It runs on its own thread, so that this one can take a signal at once, even during a long native call. SIGTERM
    first runs what was given to `shutdown.before_exit`. SIGINT, and the end of the parent, do not wait for anything.
    """
    terminal = Terminal(name, where)
    if report_fd is None and name == "worker":
        keep(name, terminal, where.hang_timeout, functools.partial(run_service, name, where, service))
    enable_stack_dumps()
    if report_fd is None:
        unblock_stderr()
        reporter = Reporter(terminal.show)
    else:
        on_parents_end(signal.SIGKILL)
        reporter = Reporter(functools.partial(write_report, os.fdopen(report_fd, "wb")))
        heart.listener = reporter.send
        if name == "worker":
            clearance.given.clear()
    logging.basicConfig(handlers=[_LibraryLog(reporter)])
    logging.captureWarnings(True)
    if where.log_format == "json":
        os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Its C++ writes a line of plain text for each bad handshake.

    def start(work: Callable[[], None]) -> None:
        """The process ends when any of these does."""

        def run() -> None:
            try:
                work()
                shutdown.requests.put(Ending.AT_ONCE)
            except BaseException as error:
                who = "the worker" if name == "rank" else f"the {name}"  # Its machine adds which rank.
                shutdown.requests.put(explain_exception(who, heart.phase, error, reporter))

        threading.Thread(target=run, name=name, daemon=True).start()

    def work() -> None:
        heart.thread = threading.get_ident()
        heart.beat()
        service(reporter)

    signal.signal(signal.SIGINT, lambda *_: shutdown.requests.put(Ending.AT_ONCE))
    signal.signal(signal.SIGTERM, lambda *_: shutdown.requests.put(Ending.GRACEFUL))
    start(work)
    if report_fd is not None:
        start(_await_parents_end)
    if (ending := _next_request()) is Ending.GRACEFUL:
        start(shutdown.run_hooks)
        while (ending := _next_request()) is Ending.GRACEFUL:  # A parent and its own parent may both send it.
            pass
    if isinstance(ending, Diagnosis):
        reporter.send(report_pb2.Report(diagnosis=ending.message))
    if report_fd is None:
        terminal.display.close()
    else:
        with contextlib.suppress(BrokenPipeError):
            sys.stdout.flush()  # What a library printed, for the parent's log file.
    os._exit(1 if isinstance(ending, Diagnosis) else 0)


def enable_stack_dumps() -> None:
    """Every thread's stack goes to stderr on a crash, and on SIGUSR1. That needs no help from a Python that hangs."""
    faulthandler.enable(2)
    faulthandler.register(signal.SIGUSR1, 2)


def _next_request() -> Ending | Diagnosis:
    while True:
        with contextlib.suppress(queue.Empty):
            return shutdown.requests.get(timeout=_SECONDS_BETWEEN_LOOKS)
        heart.beat()


def _await_parents_end() -> None:
    with contextlib.suppress(ConnectionError):
        while os.read(0, 1):  # The parent holds the other end, which closes even if it is killed.
            clearance.given.set()


class _LibraryLog(logging.Handler):
    """Other libraries' warnings, in the format of our own lines. An exception's message may quote a prompt."""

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
