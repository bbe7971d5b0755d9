"""What a service prints: progress bars on a terminal, plain lines in a log, or one JSON object a line.

Nothing here fails, or waits for more than a moment, when the output cannot be written.
"""

import functools
import json
import logging
import sys
from typing import TYPE_CHECKING, Protocol, TextIO, cast

from ...common.errors import Diagnosis, printable
from ...common.settings.router import RouterSettings
from ...common.units import format_bytes
from ...protocol import report_pb2
from .log_formats import JsonFormatter, TextFormatter
from .log_writer import LogWriter
from .ready_message import ready_message

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID

_LEVELS = logging.getLevelNamesMapping()


class Console(Protocol):
    """Where a supervisor shows what its children report."""

    def say(self, message: str, level: str = "info") -> None: ...
    def report(self, report: report_pb2.Report, service: str) -> None: ...
    def progress(self, progress: report_pb2.Progress) -> None: ...
    def diagnosis(self, diagnosis: Diagnosis) -> None: ...
    def close(self) -> None: ...


class Display:
    """The ready message and diagnoses are printed at every log level."""

    def __init__(self, service: str, level: str, formatter: logging.Formatter) -> None:
        self._formatter = formatter
        self._stdout = LogWriter(sys.stdout, self._describe_loss)
        self._stderr = LogWriter(sys.stderr, self._describe_loss)
        # It has no parent. The root logger sends libraries' warnings to this display, so propagating would loop.
        self._logger = logging.Logger(service, _LEVELS[level.upper()])
        self._logger.addHandler(handler := logging.StreamHandler(self._stdout))
        handler.setFormatter(formatter)
        self._bars: Progress | None = None
        self._tasks: dict[str, TaskID] = {}
        self._done: dict[str, int] = {}

    def say(self, message: str, level: str = "info", **fields: object) -> None:
        """`fields` appear only in the JSON format, so `message` must say everything that a person needs."""
        if _LEVELS[level.upper()] >= self._logger.level:
            self._log(message, level, **fields)

    def report(self, report: report_pb2.Report, service: str) -> None:
        """Print a notice or a log entry."""
        fields = json.loads(report.log.fields or "{}")
        self.say(report.notice or report.log.message, report.level or "info", service=service, **fields)

    def ready(
        self, settings: RouterSettings, ports: report_pb2.Listening, router: report_pb2.Ready, summary: str
    ) -> None:
        self._stop_bars()
        self._stdout.write("".join(f"{printable(line)}\n" for line in ready_message(settings, ports, router, summary)))

    def diagnosis(self, diagnosis: Diagnosis) -> None:
        self.close()  # The two streams may be one file, where the order must hold.
        self._stderr.write(f"{diagnosis}\n")
        self._stderr.drain()

    def progress(self, progress: report_pb2.Progress) -> None:
        task, done, total = printable(progress.task), progress.done_bytes, progress.total_bytes
        before = self._done.get(task, -1)
        if done <= before:
            return
        self._done[task] = done
        if self._has_terminal():
            self._draw(task, done, total)
        elif before < 0 or done * 4 // total > before * 4 // total:
            self.say(f"{task}: {done * 100 // total}% of {format_bytes(total)}")

    def close(self) -> None:
        """Give the terminal back, and let the reader catch up. Call it before the process ends or forks."""
        self._stop_bars()
        self._stdout.drain()

    def _log(self, message: str, level: str, **fields: object) -> None:
        self._stop_bars()
        self._logger.handle(self._record(message, level, fields))

    def _record(self, message: str, level: str, fields: dict[str, object]) -> logging.LogRecord:
        name, number = self._logger.name, _LEVELS[level.upper()]
        return self._logger.makeRecord(name, number, "", 0, message, (), None, extra={"fields": fields})

    def _describe_loss(self, lines: int) -> str:
        message = f"Dropped {lines:,} line{'s' * (lines != 1)} of the log, which could not be written."
        return self._formatter.format(self._record(message, "warning", {"dropped_lines": lines}))

    def _stop_bars(self) -> None:
        """Stop redrawing the progress bars, and leave them on the screen."""
        if self._bars:
            self._bars.stop()
            self._bars, self._tasks = None, {}

    def _has_terminal(self) -> bool:
        return self._stdout.isatty()

    def _draw(self, task: str, done: int, total: int) -> None:
        from rich import console, progress

        if self._bars is None:
            self._bars = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.DownloadColumn(binary_units=True),
                progress.TimeRemainingColumn(elapsed_when_finished=True),
                console=console.Console(file=cast(TextIO, self._stdout)),
            )
            self._bars.start()
        if task not in self._tasks:
            self._tasks[task] = self._bars.add_task(task, total=total)
        self._bars.update(self._tasks[task], completed=done)


class _JsonDisplay(Display):
    def ready(
        self, settings: RouterSettings, ports: report_pb2.Listening, router: report_pb2.Ready, summary: str
    ) -> None:
        where = {"host": settings.host, "http_port": ports.http_port, "grpc_port": ports.grpc_port}
        self._log(f"Tokenyard is ready, serving {router.model}", "info", model=router.model, summary=summary, **where)

    def diagnosis(self, diagnosis: Diagnosis) -> None:
        for parts in (diagnosis.message, *diagnosis.message.more):
            evidence = {name: value for name, value in (("details", [*parts.details]), ("log", parts.log)) if value}
            self._log(parts.error, "error", where=parts.where, because=parts.because, fix=parts.fix, **evidence)
        self.close()

    def _has_terminal(self) -> bool:
        return False


@functools.cache
def open_display(log_format: str, log_level: str, service: str) -> Display:
    """The result is cached, so that all of a process's lines go through one queue and keep their order."""
    if log_format == "json":
        return _JsonDisplay(service, log_level, JsonFormatter())
    return Display(service, log_level, TextFormatter())
