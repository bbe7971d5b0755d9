"""What a service prints: progress bars on a terminal, plain lines in a log, or one JSON object a line."""

import datetime
import json
import sys
from typing import TYPE_CHECKING

from ..common.errors import Diagnosis, printable
from ..common.settings import RouterSettings
from ..common.units import format_bytes
from ..protocol import report_pb2
from .ready_message import ready_message

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID


class Display:
    def __init__(self) -> None:
        self._bars: Progress | None = None
        self._tasks: dict[str, TaskID] = {}
        self._done: dict[str, int] = {}

    def say(self, message: str, level: str = "info", **fields: object) -> None:
        """`fields` are for programs. They say nothing that a person needs and `message` lacks."""
        self.close()
        print(printable(message), flush=True)

    def report(self, report: report_pb2.Report, service: str) -> None:
        """A notice, or a log entry."""
        fields = json.loads(report.log.fields or "{}")
        self.say(report.notice or report.log.message, report.level or "info", service=service, **fields)

    def ready(
        self, settings: RouterSettings, ports: report_pb2.Listening, router: report_pb2.Ready, summary: str
    ) -> None:
        self.close()
        print("\n".join(map(printable, ready_message(settings, ports, router, summary))), flush=True)

    def diagnosis(self, diagnosis: Diagnosis) -> None:
        self.close()
        print(diagnosis, file=sys.stderr, flush=True)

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
        """Leave the bars as they stand, and give the terminal back."""
        if self._bars:
            self._bars.stop()
            self._bars, self._tasks = None, {}

    def _has_terminal(self) -> bool:
        return sys.stdout.isatty()

    def _draw(self, task: str, done: int, total: int) -> None:
        from rich import progress

        if self._bars is None:
            self._bars = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.DownloadColumn(binary_units=True),
                progress.TimeRemainingColumn(elapsed_when_finished=True),
            )
            self._bars.start()
        if task not in self._tasks:
            self._tasks[task] = self._bars.add_task(task, total=total)
        self._bars.update(self._tasks[task], completed=done)


class _JsonDisplay(Display):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def say(self, message: str, level: str = "info", **fields: object) -> None:
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
        print(
            json.dumps({"time": now, "level": level, "service": self._service, "message": message} | fields), flush=True
        )

    def ready(
        self, settings: RouterSettings, ports: report_pb2.Listening, router: report_pb2.Ready, summary: str
    ) -> None:
        where = {"host": settings.host, "http_port": ports.http_port, "grpc_port": ports.grpc_port}
        self.say(f"Tokenyard is ready, serving {router.model}", "info", model=router.model, summary=summary, **where)

    def diagnosis(self, diagnosis: Diagnosis) -> None:
        for parts in (diagnosis.message, *diagnosis.message.more):
            evidence = {name: value for name, value in (("details", [*parts.details]), ("log", parts.log)) if value}
            self.say(parts.error, "error", where=parts.where, because=parts.because, fix=parts.fix, **evidence)

    def _has_terminal(self) -> bool:
        return False


def open_display(log_format: str, service: str) -> Display:
    return _JsonDisplay(service) if log_format == "json" else Display()
