"""The log file that a diagnosis names. It has the children's output and the tracebacks that the screen leaves out."""

import contextlib
import os
import tempfile
import time
from collections import deque
from typing import IO

from ...common.errors import Diagnosis, printable

_MOST_BYTES = 1 << 20


class LogFile:
    """The last MiB is kept in memory until something fails, so a clean run leaves no file, even after SIGKILL."""

    def __init__(self) -> None:
        self._lines: deque[bytes] = deque()
        self._bytes = 0
        self._file: IO[bytes] | None = None

    def add(self, service: str, text: str) -> None:
        for line in text.splitlines():
            self._lines.append(f"{time.strftime('%F %T')} {service}: {printable(line)}\n".encode())
            self._bytes += len(self._lines[-1])
        while self._bytes > _MOST_BYTES:
            self._bytes -= len(self._lines.popleft())

    def attach(self, diagnosis: Diagnosis) -> Diagnosis:
        """Write the file, readable by this user only, and name it in the diagnosis. An empty log is not written."""
        if self._lines:
            with contextlib.suppress(OSError):
                if not self._file or not os.path.exists(self._file.name):
                    self._file = tempfile.NamedTemporaryFile(prefix="tokenyard-", suffix=".log", delete=False)  # noqa: SIM115
                self._file.seek(0)
                self._file.writelines(self._lines)
                self._file.truncate()
                diagnosis.message.log = printable(self._file.name)
        return diagnosis
