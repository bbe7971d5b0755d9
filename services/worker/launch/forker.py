"""One process imports torch for all of a machine's ranks, and forks them.

It opens no GPU, no gRPC channel and no thread, so a fork of it is as good as a fresh process, and takes milliseconds.
"""

import contextlib
import ctypes
import functools
import gc
import json
import os
import re
import select
import signal
import socket
import struct
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from ...cli.main import main
from ...common.lifecycle.reporter import Reporter, write_report
from ...protocol import report_pb2
from ...supervision.children.child import Child, Events, Streams, on_parents_end, spawn
from ...supervision.children.postmortem import explain_exception
from ...supervision.service_process import enable_stack_dumps

CAN_FORK = sys.platform == "linux"  # macOS's system libraries do not survive it.
NAME = "parent of the ranks"

_NUMBER = struct.Struct("<i")
_SECONDS_BETWEEN_LOOKS = 0.1
_PR_SET_NAME = 15


class Forker:
    """A machine's handle on that process. It can fork once its child has reported that it is ready."""

    def __init__(self, events: Events) -> None:
        program = (sys.executable, "-P", "-m", __name__)
        self.child = Child(NAME, (), events, lambda _, streams: spawn((), streams, program))

    def launch(
        self, name: str, env: Mapping[str, str], arguments: Sequence[str], streams: Streams
    ) -> tuple[int, Callable[[], int]]:
        """Raises OSError if that process has gone."""
        request = json.dumps([name, dict(env), list(arguments)]).encode()
        news, its_end = os.pipe()  # The rank's process id, and later its status.
        self.wake()
        socket.send_fds(self.child.lifeline, [_NUMBER.pack(len(request))], [streams.output, streams.reports, its_end])
        os.close(its_end)
        self.child.lifeline.sendall(request)
        if not (pid := os.read(news, _NUMBER.size)):
            raise OSError("it has ended")

        def reap() -> int:
            with os.fdopen(news, "rb") as pipe:
                status = pipe.read(_NUMBER.size)
            return _NUMBER.unpack(status)[0] if status else -signal.SIGKILL  # It went with its parent.

        return _NUMBER.unpack(pid)[0], reap

    def wake(self) -> None:
        """Before anything waits for it, in case it was suspended."""
        self.child.send_signal(signal.SIGCONT)


def kill_rank(pid: int) -> None:
    """NCCL removes a file of shared memory only once the peer has opened it, so a killed rank may leave some."""
    names = []
    with contextlib.suppress(OSError):
        names = re.findall(r"(?m) (/dev/shm/[nr]ccl-[\w-]+)$", Path(f"/proc/{pid}/maps").read_text(errors="replace"))
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    for name in names:
        with contextlib.suppress(OSError):
            os.unlink(name)


def _serve(report_fd: int) -> NoReturn:
    on_parents_end(signal.SIGKILL)
    enable_stack_dumps()
    gc.disable()
    for number in (signal.SIGINT, signal.SIGTERM):  # systemd sends one to every process, and the ranks need this one.
        signal.signal(number, signal.SIG_IGN)
    with os.fdopen(report_fd, "wb") as reports:
        reporter = Reporter(functools.partial(write_report, reports))
        try:
            from . import rank  # noqa: F401
        except Exception as error:
            diagnosis = explain_exception("the worker", "importing torch", error, reporter)
            reporter.send(report_pb2.Report(diagnosis=diagnosis.message))
            os._exit(1)
        reporter.send(report_pb2.Report(ready=report_pb2.Ready()))
    gc.freeze()  # A collection in a rank would copy every page that it visits.
    gc.enable()
    on_parents_end(signal.SIGCONT)  # From here on it must be awake to clear up.

    parent, (lifeline, own_end) = socket.socket(fileno=os.dup(0)), os.pipe()
    ranks: dict[int, int] = {}  # By process id, the pipe for its news.
    with contextlib.suppress(OSError):
        while True:
            for pid in list(ranks):
                if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                    with os.fdopen(ranks.pop(pid), "wb") as pipe:
                        pipe.write(_NUMBER.pack(os.waitstatus_to_exitcode(ended[1])))
            if not select.select([parent], [], [], _SECONDS_BETWEEN_LOOKS)[0]:
                continue
            header, fds, _, _ = socket.recv_fds(parent, _NUMBER.size, 3)
            if not header:
                break
            name, env, arguments = json.loads(parent.recv(_NUMBER.unpack(header)[0], socket.MSG_WAITALL))
            output, its_reports, news = fds
            if not (pid := os.fork()):
                unneeded = (parent.detach(), own_end, news, *ranks.values())
                _become_rank(name, env, arguments, Streams(lifeline, output, its_reports, unneeded))
            ranks[pid] = news
            os.write(news, _NUMBER.pack(pid))
            os.close(output)
            os.close(its_reports)
    for pid in ranks:
        kill_rank(pid)
    for pid in ranks:
        os.waitpid(pid, 0)
    os._exit(0)


def _become_rank(name: str, env: dict[str, str], arguments: list[str], streams: Streams) -> NoReturn:
    try:
        streams.adopt()
        os.environ.update(env)
        ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode())  # In `top`. Its command line stays its parent's.
        main([*arguments, f"--report-fd={streams.reports}"])
    except BaseException as error:
        print(error, file=sys.stderr, flush=True)
    os._exit(1)


if __name__ == "__main__":
    _serve(int(sys.argv[-1].removeprefix("--report-fd=")))
