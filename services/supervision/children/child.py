"""A parent's handle on one child process: its reports, its output, its hangs and its end."""

import contextlib
import os
import queue
import re
import signal
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence

from ...common.errors import Diagnosis
from ...common.lifecycle.channel import Channel
from ...common.lifecycle.hang_detector import Ticker, explain_hang
from ...common.lifecycle.heartbeat import SERVING
from ...protocol import report_pb2
from . import postmortem
from .launching import Launch, Streams
from .monitor import ProcessMonitor, usage_of

SECONDS_TO_STOP = 10  # How long a worker or a tokenizer may take to exit after SIGTERM.
# How long a parent may block between two calls of `poll`. The kernel may deliver a signal to another thread, which
# would not wake the main one, so this also bounds how late a signal is handled.
POLL_SECONDS = 0.1

_MOST_LINES, _MOST_LINE_BYTES = 2000, 4096
_SECONDS_BEFORE_SHOWING_OUTPUT = 3
_SECONDS_FOR_A_STACK, _SECONDS_BETWEEN_LINES = 3, 0.1
_NOISE = re.compile(r"\s*$|[NR]CCL version |\[Gloo\] Rank \d+ is connected")

# A child's name with one of its reports, or with None once it has ended.
# Not a SimpleQueue, whose timed `get` waits for ever if a signal is handled just as its time runs out.
Events = queue.Queue[tuple[str, report_pb2.Report | None]]


class Child:
    """Everything that the child reports is put in `events`, and so is each line that it prints, as a `transcript`.

    A printed line is shown on the screen only if the child is ready and still alive a few seconds later. If the child
    dies first, the line becomes evidence in the diagnosis, so a crash does not flood the screen.
    """

    def __init__(self, name: str, events: Events, launch: Launch) -> None:
        self.name = name
        self.title = f"the {name}"  # What diagnoses call it.
        self.ready: report_pb2.Ready | None = None  # The parent sets this when it handles that report.
        self.status: int | None = None
        self._events, self._ended, self._is_killed = events, threading.Event(), False
        self._monitor, self._ticker, self._detects_hangs = ProcessMonitor(), Ticker(), True
        self._unshown: deque[tuple[float, str]] = deque(maxlen=_MOST_LINES)  # Lines, with the time of each.
        self._oom_kills_before = postmortem.count_oom_kills()

        (self._stdin, its_stdin), (channel, its_channel) = socket.socketpair(), socket.socketpair()
        output, its_output = os.pipe()
        self.channel = Channel(channel)
        own_ends = (self._stdin.fileno(), output, channel.fileno())
        streams = Streams(its_stdin.detach(), its_output, its_channel.detach(), own_ends)
        self.pid, wait = launch(streams)
        for fd in (streams.stdin, streams.output, streams.channel):
            os.close(fd)
        readers = [_start(self._read_output, output), _start(self._read_reports)]
        _start(self._await_status, wait, readers)

    @property
    def phase(self) -> str:
        return SERVING if self.ready else self._monitor.detector.heartbeat.phase

    def permit_loading(self) -> None:
        """Until this is called, the child's `reporter.wait_for_load_permit()` blocks."""
        self._instruct(report_pb2.Instruction(load_permit=True))

    def send_payload(self, payload: bytes) -> None:
        """The child gets it from `Parent.wait_for_payload`. It may be of any size."""
        self._instruct(report_pb2.Instruction(payload=payload))

    def poll(self, timeout: float) -> str | None:
        """Call this every POLL_SECONDS or sooner. Returns why the child counts as hung, if it does."""
        if self.status is not None or self._is_killed or not self._ticker.is_due():
            return None
        if self.ready:
            self._show_output(time.monotonic() - _SECONDS_BEFORE_SHOWING_OUTPUT)
        return self._monitor.tick(usage_of(self.pid), timeout, self.ready is not None) if self._detects_hangs else None

    def stop_detecting_hangs(self) -> None:
        self._detects_hangs = False

    def dismiss(self) -> None:
        """Tell it to exit at once. Unlike SIGINT, this draws no traceback from a Python that is still starting."""
        with contextlib.suppress(OSError):
            self._stdin.shutdown(socket.SHUT_RDWR)

    def terminate(self) -> None:
        self.send_signal(signal.SIGTERM)

    def kill(self) -> None:
        self._is_killed = True
        self.send_signal(signal.SIGKILL)

    def send_signal(self, number: int) -> None:
        if self.status is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def ends_within(self, seconds: float) -> bool:
        return self._ended.wait(seconds)

    def await_end(self, seconds: float = SECONDS_TO_STOP) -> None:
        """Call this after `dismiss` or `terminate`. The child is killed if it takes longer than `seconds`."""
        if not self._ended.wait(seconds):
            self.kill()
            self._ended.wait(6 * SECONDS_TO_STOP)  # A process that is stuck in a driver may never exit.

    def explain_death(self) -> Diagnosis:
        self._ended.wait()
        evidence = self._stack() + postmortem.last_output(self._lines())
        return postmortem.explain_status(self.title, self.phase, self.status or 0, self._oom_kills_before, evidence)

    def explain_hang(self, because: str, flag: str) -> Diagnosis:
        """The caller must then kill the child: see `take_stack`."""
        return explain_hang(self.title, self.phase, because, flag, self.take_stack())

    def take_stack(self) -> list[str]:
        """Use this only before killing the child. It wakes a suspended one, and ends one that has only just started."""
        self.send_signal(signal.SIGUSR1)
        self.send_signal(signal.SIGCONT)
        for _ in range(round(_SECONDS_FOR_A_STACK / _SECONDS_BETWEEN_LINES)):
            before = self._lines()
            if self._ended.wait(_SECONDS_BETWEEN_LINES) or (self._lines() == before and self._stack()):
                break
        return self._stack()

    def _instruct(self, instruction: report_pb2.Instruction) -> None:
        _start(self.channel.send, instruction)  # On a thread, so that a frozen child cannot block its parent.

    def _stack(self) -> list[str]:
        return postmortem.stack_in(self._lines(), self._monitor.detector.heartbeat.thread)

    def _lines(self) -> list[str]:
        return [line for _, line in self._unshown.copy()]

    def _show_output(self, until: float) -> None:
        with contextlib.suppress(IndexError):
            while self._unshown[0][0] <= until:
                if not _NOISE.match(line := self._unshown.popleft()[1]):
                    entry = report_pb2.LogEntry(message=f"{self.name}: {line}")
                    self._events.put((self.name, report_pb2.Report(log=entry, level="warning")))

    def _read_output(self, fd: int) -> None:
        with os.fdopen(fd, "rb") as pipe:
            while written := pipe.readline(_MOST_LINE_BYTES):
                line = written.decode(errors="backslashreplace").rstrip()
                self._unshown.append((time.monotonic(), line))
                if line:
                    self._events.put((self.name, report_pb2.Report(transcript=line)))

    def _read_reports(self) -> None:
        with self.channel.connection:
            for report in self.channel.receive(report_pb2.Report):
                if report.HasField("heartbeat"):
                    self._monitor.detector.hear(report.heartbeat)
                else:
                    self._events.put((self.name, report))

    def _await_status(self, wait: Callable[[], int], readers: Sequence[threading.Thread]) -> None:
        self.status = wait()
        for reader in readers:
            reader.join(_SECONDS_FOR_A_STACK)  # A process that the child started may hold its streams open.
        if self.status == 0:
            self._show_output(time.monotonic())
        self._stdin.close()
        self._events.put((self.name, None))
        self._ended.set()


def _start(function: Callable[..., None], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread
