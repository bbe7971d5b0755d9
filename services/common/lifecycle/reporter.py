"""How a service tells people what it is doing: on its own terminal, or through the process that started it."""

import contextlib
import json
import struct
import threading
import time
from collections.abc import Callable, Iterator
from typing import BinaryIO

from ...protocol import report_pb2
from ..errors import encodable
from . import clearance
from .heartbeat import SERVING, heart

_LENGTH = struct.Struct("<I")
_SECONDS_BETWEEN_PROGRESS = 0.1


class Reporter:
    """Safe to call from any thread."""

    def __init__(self, deliver: Callable[[report_pb2.Report], None]) -> None:
        self._deliver = deliver
        self._lock = threading.Lock()
        self._last_progress = 0.0

    def send(self, report: report_pb2.Report) -> None:
        with self._lock:
            self._deliver(report)

    def notice(self, text: str, level: str = "info") -> None:
        self.send(report_pb2.Report(notice=encodable(text), level=level))

    def log(self, level: str, message: str, **fields: object) -> None:
        """Unlike a notice, which `serve` says once, it is always printed."""
        entry = report_pb2.LogEntry(message=encodable(message), fields=json.dumps(fields))
        self.send(report_pb2.Report(log=entry, level=level))

    def wait_for_load_permit(self) -> None:
        """Under `serve`, a worker neither downloads nor reads a weight until the tokenizer has passed its checks."""
        clearance.given.wait()

    def transcribe(self, text: str) -> None:
        """For the log file, which is written only if something fails."""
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

    def ready(self, summary: str, model: str = "", ids_below: int = 0, refuses_chats: bool = False) -> None:
        heart.enter(SERVING)
        ready = report_pb2.Ready(summary=summary, model=model, ids_below=ids_below, refuses_chats=refuses_chats)
        self.send(report_pb2.Report(ready=ready))


def write_report(pipe: BinaryIO, report: report_pb2.Report) -> None:
    body = report.SerializeToString()
    with contextlib.suppress(BrokenPipeError):  # The parent is gone, and this process is about to follow.
        pipe.write(_LENGTH.pack(len(body)) + body)
        pipe.flush()


def read_reports(pipe: BinaryIO) -> Iterator[report_pb2.Report]:
    """Yield reports until the writer ends, even if it ends in the middle of one."""
    while len(header := pipe.read(_LENGTH.size)) == _LENGTH.size:
        (length,) = _LENGTH.unpack(header)
        if len(body := pipe.read(length)) == length:
            yield report_pb2.Report.FromString(body)
