"""What child processes wrote, and what the screen leaves out. It is kept in memory until something fails."""

import contextlib
import os
import tempfile
import time
from collections import deque
from typing import IO

from ...common.errors import Diagnosis, printable

_MOST_BYTES = 1 << 20


class LogFile:
    """So a clean run leaves no file, even if it ends by SIGKILL. Of a long run, the end is kept."""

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
        """Write the file, for this user alone, and name it: if there is anything to tell, and anywhere to write."""
        if self._lines:
            with contextlib.suppress(OSError):
                if not self._file or not os.path.exists(self._file.name):
                    self._file = tempfile.NamedTemporaryFile(prefix="tokenyard-", suffix=".log", delete=False)  # noqa: SIM115
                self._file.seek(0)
                self._file.writelines(self._lines)
                self._file.truncate()
                diagnosis.message.log = printable(self._file.name)
        return diagnosis
