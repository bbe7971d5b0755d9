"""Writes to standard output or error without ever holding up, or failing, the caller."""

import contextlib
import os
import select
import stat
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TextIO

MAX_QUEUED_BYTES = 1 << 20
_SECONDS_FOR_A_WRITE = 1  # If a write takes longer, we assume that nobody is reading.
_SECONDS_TO_DRAIN = 3


class LogWriter:
    """A text file that any thread may write to. Lines that cannot be written are dropped, and counted.

    The oldest go first, so a final diagnosis always has a place. Its thread runs only while there is something to
    write, so a process may fork once it has drained.
    """

    def __init__(self, stream: TextIO | None, describe_loss: Callable[[int], str]) -> None:
        """`stream` is None if the process was started without it. `describe_loss` gives the line that marks a gap."""
        self._fd, self.encoding = (stream.fileno(), stream.encoding) if stream else (-1, "utf-8")
        self._describe_loss = describe_loss
        self._lock = threading.Lock()
        self._queue: deque[bytes] = deque()
        self._queued_bytes = self._dropped_lines = 0
        self._thread: threading.Thread | None = None
        self._last_progress = 0.0
        self._is_line_cut = False

    def isatty(self) -> bool:
        return os.isatty(self._fd)

    def write(self, text: str) -> int:
        data = self._encode(text)
        with self._lock:
            while self._queue and self._queued_bytes + len(data) > MAX_QUEUED_BYTES:
                self._dropped_lines += self._pop().count(b"\n")
            self._queue.append(data)
            self._queued_bytes += len(data)
            if self._thread is None:
                self._last_progress = time.monotonic()
                self._thread = threading.Thread(target=self._write_queue, name="log", daemon=True)
                self._thread.start()
        return len(text)

    def flush(self) -> None:
        """`logging` and `rich` call it after every write, so it must not wait."""

    def drain(self) -> None:
        """Wait for what is queued, as long as a reader takes it, and for a few seconds at most."""
        deadline = time.monotonic() + _SECONDS_TO_DRAIN
        while thread := self._thread:
            if (seconds := min(deadline, self._last_progress + _SECONDS_FOR_A_WRITE) - time.monotonic()) <= 0:
                return
            thread.join(seconds)

    def _encode(self, text: str) -> bytes:
        return text.encode(self.encoding, "backslashreplace")

    def _pop(self) -> bytes:
        self._queued_bytes -= len(self._queue[0])
        return self._queue.popleft()

    def _write_queue(self) -> None:
        while True:
            with self._lock:
                if not self._queue:
                    self._thread = None
                    return
                data, dropped, self._dropped_lines = self._pop(), self._dropped_lines, 0
            if dropped and self._send(self._encode(self._describe_loss(dropped) + "\n")):
                dropped = 0
            if dropped or not self._send(data):
                with self._lock:
                    self._dropped_lines += dropped + data.count(b"\n")

    def _send(self, data: bytes) -> bool:
        """A disk may fill in the middle of a line. The next then starts on a new one."""
        data = b"\n" * self._is_line_cut + data
        while data:
            try:
                count = os.write(self._fd, data)
            except BlockingIOError:
                select.select([], [self._fd], [])
            except OSError:
                return False
            else:
                self._is_line_cut, data = not data[:count].endswith(b"\n"), data[count:]
                self._last_progress = time.monotonic()
        self._is_line_cut = False
        return True


def unblock_stderr() -> None:
    """Compiled code, such as gRPC's, writes to stderr directly, and would wait for ever on a full pipe.

    The pipe is opened anew, since O_NONBLOCK on the inherited descriptor would change it for other processes too.
    """
    with contextlib.suppress(OSError):
        if sys.platform == "linux" and stat.S_ISFIFO(os.fstat(2).st_mode):
            os.dup2(own := os.open("/proc/self/fd/2", os.O_WRONLY | os.O_NONBLOCK), 2)
            os.close(own)
