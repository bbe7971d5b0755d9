"""What this process is doing, for the parent that must tell whether it is slow or dead."""

import contextlib
from collections.abc import Callable, Iterator

from ...protocol import report_pb2

STARTING, SERVING = "starting", "serving"


class Heart:
    """Any thread may use it. In a process that no parent watches, its beats go nowhere."""

    def __init__(self) -> None:
        self.phase, self.progress = STARTING, 0
        self.thread = 0  # The one at work.
        self.listener: Callable[[report_pb2.Report], None] = lambda _: None
        self._waits: list[None] = []

    def enter(self, phase: str) -> None:
        """Begin a phase, or get on with it. A new one is told at once, since its first call may crash."""
        is_new, self.phase, self.progress = phase != self.phase, phase, self.progress + 1
        if is_new:
            self.beat()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """For something that has a deadline of its own, or that someone else watches."""
        self._waits.append(None)
        try:
            yield
        finally:
            self._waits.pop()

    def beat(self) -> None:
        beat = report_pb2.Heartbeat(
            phase=self.phase, progress=self.progress, waiting=bool(self._waits), thread=self.thread
        )
        self.listener(report_pb2.Report(heartbeat=beat))


heart = Heart()
