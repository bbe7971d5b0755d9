"""A `tokenyard` service as a child process, which reports over a pipe and cannot outlive its parent."""

import contextlib
import ctypes
import os
import queue
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ...common.errors import Diagnosis
from ...common.lifecycle.heartbeat import SERVING, STARTING
from ...common.lifecycle.reporter import read_reports
from ...protocol import report_pb2
from . import postmortem
from .monitor import Vigil

# -P keeps the current folder, which may be a model's, off the import path.
PROGRAM = (sys.executable, "-P", "-m", "tokenyard")
SECONDS_TO_STOP = 10  # What a worker or a tokenizer may take after SIGTERM.

_PR_SET_PDEATHSIG = 1
_MOST_LINES, _MOST_LINE_BYTES = 2000, 4096
_SECONDS_TO_OUTLIVE_A_LINE = 3
_SECONDS_FOR_A_STACK, _SECONDS_BETWEEN_LINES = 3, 0.1
_CHATTER = re.compile(r"\s*$|[NR]CCL version |\[Gloo\] Rank \d+ is connected")

# A service's name with its report, or with None once it has ended.
Events = queue.SimpleQueue[tuple[str, report_pb2.Report | None]]


class Streams(NamedTuple):
    """A child's ends."""

    lifeline: int  # Its stdin. It ends when that closes.
    output: int
    reports: int
    unneeded: Sequence[int] = ()  # What a child that is forked would inherit, and must not keep open.

    def adopt(self) -> None:
        """In a process that was forked."""
        for source, target in ((self.lifeline, 0), (self.output, 1), (self.output, 2)):
            os.dup2(source, target)
        for fd in (self.lifeline, self.output, *self.unneeded):
            os.close(fd)


# Starts a command. Returns its process id, and a function that waits for its exit status.
Launch = Callable[[Sequence[str], Streams], tuple[int, Callable[[], int]]]


def spawn(
    arguments: Sequence[str], streams: Streams, program: Sequence[str] = PROGRAM, env: Mapping[str, str] | None = None
) -> tuple[int, Callable[[], int]]:
    process = subprocess.Popen(
        [*program, *arguments, f"--report-fd={streams.reports}"],
        stdin=streams.lifeline,
        stdout=streams.output,
        stderr=streams.output,
        pass_fds=[streams.reports],
        env={**os.environ, **(env or {})},
        process_group=0,  # That keeps Ctrl-C from it, so that we stop it, in order.
    )
    return process.pid, process.wait


def on_parents_end(number: int) -> None:
    """Have the kernel send this process a signal then. One that is frozen would not see its stdin close."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(number))


class Child:
    """What it writes becomes `transcript` reports. If it goes on to live, `look` passes that on for the screen too."""

    def __init__(
        self, name: str, arguments: Sequence[str], events: Events, launch: Launch = spawn, held: bool = False
    ) -> None:
        """Secrets are not among `arguments`: the child finds them in the environment that it inherits.

        A worker that is `held` reads no weight until it is released.
        """
        self.name, self.command = name, name.split()[0]  # A replica's name ends with its number.
        self.title = f"the {name}"
        self.ready: report_pb2.Ready | None = None
        self.status: int | None = None
        self._events, self._vigil, self._ended = events, Vigil(), threading.Event()
        self._unshown: deque[tuple[float, str]] = deque(maxlen=_MOST_LINES)
        self._oom_kills, self._is_held = postmortem.count_oom_kills(), self.command == "worker"
        self._is_condemned = self._awaits_peers = False

        self.lifeline, its_end = socket.socketpair()
        (output, its_output), (reports, its_reports) = os.pipe(), os.pipe()
        streams = Streams(its_end.detach(), its_output, its_reports, (self.lifeline.fileno(), output, reports))
        self.pid, reap = launch([self.command, *arguments], streams)
        for fd in (streams.lifeline, its_output, its_reports):
            os.close(fd)
        readers = [_start(self._read_output, output), _start(self._read_reports, reports)]
        _start(self._await_status, reap, readers)
        if not held:
            self.release()

    @property
    def phase(self) -> str:
        return SERVING if self.ready else self._vigil.beat.phase or STARTING

    @property
    def is_waiting(self) -> bool:
        return self._vigil.beat.waiting

    def release(self) -> None:
        if self._is_held:
            self._is_held = False
            with contextlib.suppress(OSError):
                self.lifeline.send(b"\n")

    def look(self, timeout: float) -> str | None:
        """Call it several times a second. Returns why the child counts as hung, if it does."""
        if self.status is not None or self._is_condemned:
            return None
        if self.ready:
            self._show_output(time.monotonic() - _SECONDS_TO_OUTLIVE_A_LINE)
        return self._vigil.look(self.pid, timeout, self.ready is not None, self._is_held or self._awaits_peers)

    def dismiss(self) -> None:
        """Tell it to end at once. Unlike SIGINT, this draws no traceback from a Python that is still starting."""
        with contextlib.suppress(OSError):
            self.lifeline.shutdown(socket.SHUT_RDWR)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self._is_condemned = True
        self.send_signal(signal.SIGKILL)

    def send_signal(self, number: int) -> None:
        if self.status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def ends_within(self, seconds: float) -> bool:
        return self._ended.wait(seconds)

    def await_end(self, seconds: float = SECONDS_TO_STOP) -> None:
        """After `dismiss`, or after SIGTERM, which lets it hand over its work. It is killed if it takes longer."""
        if not self._ended.wait(seconds):
            self.kill()
            self._ended.wait(6 * SECONDS_TO_STOP)  # One that is stuck in a driver may never go.

    def explain_death(self) -> Diagnosis:
        self._ended.wait()
        evidence = self._stack() + postmortem.last_words(self._lines())
        return postmortem.explain_status(self.title, self.phase, self.status or 0, self._oom_kills, evidence)

    def explain_hang(self, because: str, flag: str) -> Diagnosis:
        fix = f"start again; if its work really takes that long, raise {flag}"
        return Diagnosis(f"{self.title} hangs", where=self.phase, because=because, fix=fix, details=self.take_stack())

    def take_stack(self) -> list[str]:
        """Only of a child that is about to be killed: one that is suspended is woken, and a young one may die of it."""
        self.send_signal(signal.SIGUSR1)
        self.send_signal(signal.SIGCONT)
        for _ in range(round(_SECONDS_FOR_A_STACK / _SECONDS_BETWEEN_LINES)):
            before = self._lines()
            if self._ended.wait(_SECONDS_BETWEEN_LINES) or (self._lines() == before and self._stack()):
                break
        return self._stack()

    def _stack(self) -> list[str]:
        return postmortem.stack_in(self._lines(), self._vigil.beat.thread)

    def _lines(self) -> list[str]:
        return [line for _, line in self._unshown.copy()]

    def _show_output(self, until: float) -> None:
        with contextlib.suppress(IndexError):
            while self._unshown[0][0] <= until:
                if not _CHATTER.match(line := self._unshown.popleft()[1]):
                    entry = report_pb2.LogEntry(message=f"{self.name}: {line}")
                    self._events.put((self.name, report_pb2.Report(log=entry, level="warning")))

    def _read_output(self, fd: int) -> None:
        with os.fdopen(fd, "rb") as pipe:
            while written := pipe.readline(_MOST_LINE_BYTES):
                line = written.decode(errors="backslashreplace").rstrip()
                self._unshown.append((time.monotonic(), line))
                if line:
                    self._events.put((self.name, report_pb2.Report(transcript=line)))

    def _read_reports(self, fd: int) -> None:
        with os.fdopen(fd, "rb") as pipe:
            for report in read_reports(pipe):
                if report.HasField("heartbeat"):
                    self._vigil.hear(report.heartbeat)
                else:
                    self._awaits_peers |= bool(report.listening.http_port)  # A router is ready only once they are.
                    self._events.put((self.name, report))

    def _await_status(self, reap: Callable[[], int], readers: Sequence[threading.Thread]) -> None:
        self.status = reap()
        for reader in readers:
            reader.join(_SECONDS_FOR_A_STACK)  # A process that it started may hold the pipe open.
        if self.status == 0:
            self._show_output(time.monotonic())
        self.lifeline.close()
        self._events.put((self.name, None))
        self._ended.set()


def _start(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
