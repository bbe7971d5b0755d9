"""The sending side of hang detection: a heartbeat says which phase some work is in, and whether it makes progress."""

from collections.abc import Callable

from ...protocol import report_pb2
from ...protocol.report_pb2 import Heartbeat

HEARTBEAT_SECONDS = 0.25
STARTING, SERVING = "starting", "serving"  # The first and the last phase. Diagnoses print a phase as their `where`.
IDLE, WORKING, WAITING = report_pb2.ACTIVITY_IDLE, report_pb2.ACTIVITY_WORKING, report_pb2.ACTIVITY_WAITING


class _Waits:
    """A context manager that may nest. Ranks enter it several times a step, so it is cheaper than a generator."""

    def __init__(self) -> None:
        self.open: list[None] = []  # Unlike a counter's, a list's updates are atomic.
        self.finished = 0

    def __enter__(self) -> None:
        self.open.append(None)

    def __exit__(self, *_: object) -> None:
        self.open.pop()
        self.finished += 1


class Heart:
    """The state that heartbeats are read from. The work updates it, and any other thread may read it."""

    def __init__(self, phase: str = STARTING) -> None:
        self.phase, self.activity = phase, WORKING
        self.progress = self.steps = self.thread = 0  # See Heartbeat in report.proto.
        self.other_progress: Callable[[], int] = lambda: 0  # A counter kept elsewhere, such as by the CPU kernels.
        self.listener: Callable[[report_pb2.Report], None] = lambda _: None
        self._waits = _Waits()

    def enter(self, phase: str) -> None:
        """Begin a phase, or count progress within it. A new phase is sent at once, since its first call may crash."""
        is_new, self.phase, self.progress = phase != self.phase, phase, self.progress + 1
        if is_new:
            self.beat()

    def waiting(self) -> _Waits:
        """Use `with heart.waiting():` around a wait that has its own deadline, so that it does not count as a hang."""
        return self._waits

    def read(self) -> Heartbeat:
        return Heartbeat(
            phase=self.phase,
            activity=WAITING if self._waits.open else self.activity,
            progress=self.progress + self._waits.finished + self.other_progress(),
            steps=self.steps,
            thread=self.thread,
        )

    def beat(self) -> None:
        """Send a heartbeat to the listener, which is the parent process if there is one."""
        self.listener(report_pb2.Report(heartbeat=self.read()))


heart = Heart()  # This process's own.


def thread_heartbeat(thread: int | None, progress: int = 0) -> Heartbeat:
    """The heartbeat of one thread of a service that is serving. `thread` is None while there is nothing to do."""
    if thread is None:
        return Heartbeat(phase=SERVING, activity=IDLE)
    return Heartbeat(phase=SERVING, activity=WORKING, progress=progress, thread=thread)
