"""How a service tells people what it is doing: on its own terminal, or through the process that started it."""

import json
import threading
import time
from collections.abc import Callable
from typing import Any

from ...protocol import report_pb2
from ..errors import encodable
from .heartbeat import SERVING, heart

_SECONDS_BETWEEN_PROGRESS = 0.1


class Reporter:
    """Safe to call from any thread."""

    def __init__(
        self, deliver: Callable[[report_pb2.Report], None], load_permit: threading.Event | None = None
    ) -> None:
        """`load_permit` is set when the parent process allows loading. Without one, loading never waits."""
        self._deliver, self._load_permit = deliver, load_permit
        self._lock = threading.Lock()
        self._last_progress = 0.0

    def send(self, report: report_pb2.Report) -> None:
        with self._lock:
            self._deliver(report)

    def notice(self, text: str, level: str = "info") -> None:
        self.send(report_pb2.Report(notice=encodable(text), level=level))

    def log(self, level: str, message: str, **fields: object) -> None:
        """Write a log line. `serve` prints a repeated notice only once, but it prints every one of these."""
        entry = report_pb2.LogEntry(message=encodable(message), fields=json.dumps(fields))
        self.send(report_pb2.Report(log=entry, level=level))

    def wait_for_load_permit(self) -> None:
        """Under `serve`, a worker neither downloads nor reads a weight until the tokenizer has passed its checks."""
        if self._load_permit:
            with heart.waiting():
                self._load_permit.wait()

    def transcribe(self, text: str) -> None:
        """Add text to the log file, which is written only if something fails. It is not shown on the screen."""
        self.send(report_pb2.Report(transcript=encodable(text)))

    def progress(self, task: str, done_bytes: int, total_bytes: int) -> None:
        now = time.monotonic()
        heart.progress += 1
        if done_bytes >= total_bytes or now - self._last_progress >= _SECONDS_BETWEEN_PROGRESS:
            self._last_progress = now
            progress = report_pb2.Progress(task=task, done_bytes=done_bytes, total_bytes=total_bytes)
            self.send(report_pb2.Report(progress=progress))

    def listening(self, grpc_port: int, http_port: int = 0) -> None:
        self.send(report_pb2.Report(listening=report_pb2.Listening(grpc_port=grpc_port, http_port=http_port)))

    def ready(self, summary: str, **from_a_router: Any) -> None:
        """The others are fields of `Ready`."""
        heart.enter(SERVING)
        self.send(report_pb2.Report(ready=report_pb2.Ready(summary=summary, **from_a_router)))
