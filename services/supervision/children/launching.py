"""How a child process is created, and which file descriptors tie it to its parent."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

_REPORT_FD_FLAG = "--report-fd"
_PR_SET_PDEATHSIG = 1


class Streams(NamedTuple):
    """The child's ends."""

    stdin: int  # Nothing is ever written to it. The child exits when it closes, as it does if the parent is killed.
    output: int  # For both stdout and stderr.
    channel: int  # See common/lifecycle/channel.py.
    unneeded: Sequence[int] = ()  # What a forked child inherits, and must not keep open.

    def adopt(self) -> None:
        """Call this in a child that was forked."""
        for source, target in ((self.stdin, 0), (self.output, 1), (self.output, 2)):
            os.dup2(source, target)
        for fd in (self.stdin, self.output, *self.unneeded):
            os.close(fd)


class Launched(NamedTuple):
    pid: int
    wait: Callable[[], int]  # Returns the exit status, or minus the number of the signal that ended it.


Launch = Callable[[Streams], Launched]


def python_command(module: str, *arguments: str) -> list[str]:
    """-P keeps the current folder, which may be a model's, off the import path."""
    return [sys.executable, "-P", "-m", module, *arguments]


def spawn(module: str, arguments: Sequence[str] = (), env: Mapping[str, str] | None = None) -> Launch:
    """Run `python -m module`. Any user can read `arguments`, so secrets must go in the environment."""

    def launch(streams: Streams) -> Launched:
        process = subprocess.Popen(
            python_command(module, *arguments, f"{_REPORT_FD_FLAG}={streams.channel}"),
            stdin=streams.stdin,
            stdout=streams.output,
            stderr=streams.output,
            pass_fds=[streams.channel],
            env={**os.environ, **(env or {})},
            process_group=0,  # Ctrl-C then reaches only the parent, which stops its children in order.
        )
        return Launched(process.pid, process.wait)

    return launch


def spawned_channel() -> int:
    """In a module that `spawn` runs with no command-line parser: the descriptor of its channel."""
    return int(sys.argv[-1].removeprefix(f"{_REPORT_FD_FLAG}="))


def signal_when_parent_ends(number: int) -> None:
    """Ask the kernel to send this process a signal then. A frozen process would not notice that its stdin closes."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(number))
