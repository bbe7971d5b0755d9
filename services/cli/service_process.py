"""The life of one service's process: who hears from it, and how it ends."""

import contextlib
import functools
import logging
import os
import queue
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

from ..common import shutdown
from ..common.errors import Diagnosis, brief
from ..common.ports import join_address
from ..common.reporter import Reporter, write_report
from ..common.settings import RouterSettings, ServiceSettings
from ..common.shutdown import Ending
from ..protocol import report_pb2
from .display import Display, open_display

_SECONDS_BETWEEN_LOOKS = 0.25  # The kernel may hand a signal to another thread, which would not wake the main one.


def run_service(
    name: str, where: RouterSettings | ServiceSettings, service: Callable[[Reporter], None], report_fd: int | None
) -> NoReturn:
    """Run `service` until it fails or is told to stop.

    It runs on its own thread, so that this one can take a signal at once, even during a long native call. SIGTERM
    first runs what was given to `shutdown.before_exit`. SIGINT, and the end of the parent, do not wait for anything.
    """
    display = open_display(where.log_format, name)
    if report_fd is None:
        reporter = Reporter(_Terminal(name, where, display).show)
    else:
        reporter = Reporter(functools.partial(write_report, os.fdopen(report_fd, "wb")))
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
                shutdown.requests.put(error if isinstance(error, Diagnosis) else _crash(name, error))

        threading.Thread(target=run, name=name, daemon=True).start()

    signal.signal(signal.SIGINT, lambda *_: shutdown.requests.put(Ending.AT_ONCE))
    signal.signal(signal.SIGTERM, lambda *_: shutdown.requests.put(Ending.GRACEFUL))
    start(lambda: service(reporter))
    if report_fd is not None:
        start(_await_parents_end)
    if (ending := _next_request()) is Ending.GRACEFUL:
        start(shutdown.run_hooks)
        while (ending := _next_request()) is Ending.GRACEFUL:  # A parent and its own parent may both send it.
            pass
    with contextlib.suppress(BrokenPipeError):
        if isinstance(ending, Diagnosis):
            reporter.send(report_pb2.Report(diagnosis=ending.message))
        display.close()
        sys.stdout.flush()
    os._exit(1 if isinstance(ending, Diagnosis) else 0)


def _next_request() -> Ending | Diagnosis:
    while True:
        with contextlib.suppress(queue.Empty):
            return shutdown.requests.get(timeout=_SECONDS_BETWEEN_LOOKS)


def _await_parents_end() -> None:
    while os.read(0, 1):  # The parent holds the other end, which closes even if it is killed.
        pass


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


def _crash(name: str, error: BaseException) -> Diagnosis:
    try:
        with tempfile.NamedTemporaryFile("w", prefix=f"tokenyard-{name}-", suffix=".log", delete=False) as log:
            traceback.print_exception(error, file=log)
        fix = f"if that does not explain it, report a bug, with the traceback in {log.name}"
    except OSError:
        traceback.print_exception(error)
        fix = "if that does not explain it, report a bug, with the traceback above"
    because = f"{type(error).__name__}: {brief(error)}"
    return Diagnosis(f"the {name} failed", where=f"running the {name}", because=because, fix=fix)


class _Terminal:
    """Shows the reports of a service that runs alone."""

    def __init__(self, name: str, where: RouterSettings | ServiceSettings, display: Display) -> None:
        self._name, self._where, self._display = name, where, display
        self._ports = report_pb2.Listening()

    def show(self, report: report_pb2.Report) -> None:
        match report.WhichOneof("event"):
            case "progress":
                self._display.progress(report.progress)
            case "notice" | "log":
                self._display.report(report, self._name)
            case "listening":
                self._ports, host = report.listening, self._where.host
                http = f" and {join_address(host, self._ports.http_port)} (HTTP)" if self._ports.http_port else ""
                self._display.say(
                    f"The {self._name} listens on {join_address(host, self._ports.grpc_port)} (gRPC){http}"
                )
            case "ready" if isinstance(self._where, RouterSettings):
                self._display.ready(self._where, self._ports, report.ready, report.ready.summary)
            case "ready":
                self._display.say(f"The {self._name} is ready: {report.ready.summary}")
            case "diagnosis":
                self._display.diagnosis(Diagnosis.from_proto(report.diagnosis))
