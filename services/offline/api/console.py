"""Shows the services' notices and progress on `sys.stderr`, which a notebook redirects to the cell."""

import contextlib
import logging
import sys
from typing import Any

from tqdm import tqdm

from ...common.errors import Diagnosis, printable
from ...protocol import report_pb2

_LEVELS = logging.getLevelNamesMapping()


class StderrConsole:
    def __init__(self, level: str) -> None:
        self._level = _LEVELS[level.upper()]
        self._bars: dict[str, tqdm[Any]] = {}

    def say(self, message: str, level: str = "info") -> None:
        if _LEVELS[level.upper()] >= self._level:
            self._print(printable(message))

    def report(self, report: report_pb2.Report, service: str) -> None:
        self.say(report.notice or report.log.message, report.level or "info")

    def diagnosis(self, diagnosis: Diagnosis) -> None:
        self._print(str(diagnosis))

    def progress(self, progress: report_pb2.Progress) -> None:
        if self._level > logging.INFO:
            return
        if (task := printable(progress.task)) not in self._bars:
            self._bars[task] = tqdm(desc=task, total=progress.total_bytes, unit="B", unit_scale=True, unit_divisor=1024)
        bar = self._bars[task]
        bar.update(progress.done_bytes - bar.n)
        if progress.done_bytes >= progress.total_bytes:
            bar.close()

    def close(self) -> None:
        for bar in self._bars.values():
            bar.close()

    def _print(self, text: str) -> None:
        with contextlib.suppress(OSError, ValueError):  # A closed stream must not end the supervisor.
            print(text, file=sys.stderr, flush=True)
