"""The life of one service's process: who hears from it, and how it ends."""

import contextlib
import functools
import os
import signal
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from typing import NoReturn

from ..common.errors import Diagnosis, brief
from ..common.ports import join_address
from ..common.reporter import Reporter, write_report
from ..protocol import report_pb2
from .display import Display, ready_message


def run_service(name: str, host: str, service: Callable[[Reporter], None], report_fd: int | None) -> NoReturn:
    """Run `service` until it fails or is told to stop.

    It runs on its own thread, so that this one can take a signal at once, even during a long native call. A service
    keeps nothing that it would have to save, so it ends without waiting for its threads.
    """
    display = Display()
    if report_fd is None:
        reporter = Reporter(_Terminal(name, host, display).show)
    else:
        reporter = Reporter(functools.partial(write_report, os.fdopen(report_fd, "wb")))

    def end(status: int) -> NoReturn:
        with contextlib.suppress(BrokenPipeError):
            display.close()
            sys.stdout.flush()
        os._exit(status)

    def run() -> None:
        try:
            service(reporter)
        except BaseException as error:
            diagnosis = error if isinstance(error, Diagnosis) else _crash(name, error)
            reporter.send(report_pb2.Report(diagnosis=diagnosis.message))
        finally:
            end(1)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: end(0))
    threading.Thread(target=run, name=name, daemon=True).start()
    if report_fd is not None:
        while os.read(0, 1):  # The supervisor holds the other end, which closes even if it is killed.
            pass
        end(0)
    while True:
        threading.Event().wait(1)  # The kernel may hand a signal to another thread, which would not wake this one.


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

    def __init__(self, name: str, host: str, display: Display) -> None:
        self._name, self._host, self._display = name, host, display
        self._ports = report_pb2.Listening()

    def show(self, report: report_pb2.Report) -> None:
        match report.WhichOneof("event"):
            case "progress":
                self._display.progress(report.progress)
            case "notice":
                self._display.say(report.notice)
            case "listening":
                self._ports = ports = report.listening
                http = f" and {join_address(self._host, ports.http_port)} (HTTP)" if ports.http_port else ""
                self._display.say(
                    f"The {self._name} listens on {join_address(self._host, ports.grpc_port)} (gRPC){http}"
                )
            case "ready" if report.ready.model:
                self._display.say(*ready_message(self._host, self._ports, report.ready, report.ready.summary))
            case "ready":
                self._display.say(f"The {self._name} is ready: {report.ready.summary}")
            case "diagnosis":
                self._display.close()
                print(Diagnosis.from_proto(report.diagnosis), file=sys.stderr, flush=True)
