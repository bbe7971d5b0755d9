"""A process that imports torch once for all of a machine's ranks, and forks each of them.

It opens no GPU and no gRPC channel, and starts no thread. So a fork of it is as good as a fresh process, and takes
milliseconds. fork_client.py starts it and sends it requests.

A request is a length with three file descriptors attached, and then that many bytes of JSON: the rank's name and its
environment variables. The descriptors are the rank's output, its channel to the machine's parent process, and a pipe on
which this process writes the rank's process id, and later its exit status.
"""

import contextlib
import ctypes
import gc
import json
import os
import re
import select
import signal
import socket
import struct
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from ...common.lifecycle.channel import Channel
from ...common.lifecycle.reporter import Reporter
from ...protocol import report_pb2
from ...supervision.children.child import POLL_SECONDS
from ...supervision.children.launching import Streams, signal_when_parent_ends, spawned_channel
from ...supervision.children.postmortem import explain_exception
from ...supervision.service_process import enable_stack_dumps

NUMBER = struct.Struct("<i")
_PR_SET_NAME = 15

RankMain = Callable[[int], NoReturn]


def kill_rank(pid: int) -> None:
    """Also removes the rank's files in /dev/shm. NCCL itself removes one only after the peer has opened it."""
    names = []
    with contextlib.suppress(OSError):
        names = re.findall(r"(?m) (/dev/shm/[nr]ccl-[\w-]+)$", Path(f"/proc/{pid}/maps").read_text(errors="replace"))
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
    for name in names:
        with contextlib.suppress(OSError):
            os.unlink(name)


def _main(parent: socket.socket) -> NoReturn:
    signal_when_parent_ends(signal.SIGKILL)
    enable_stack_dumps()
    for number in (signal.SIGINT, signal.SIGTERM):  # systemd signals every process, and the ranks die with this one.
        signal.signal(number, signal.SIG_IGN)
    rank_main = _import_rank(Reporter(Channel(parent).send))
    signal_when_parent_ends(signal.SIGCONT)  # From here on it must outlive its parent, even if frozen, to clean up.
    ranks: dict[int, int] = {}  # For each process id, the pipe for its exit status.
    with contextlib.suppress(OSError):
        _serve_requests(parent, rank_main, ranks)
    for pid in ranks:
        kill_rank(pid)
    for pid in ranks:
        os.waitpid(pid, 0)
    os._exit(0)


def _import_rank(reporter: Reporter) -> RankMain:
    gc.disable()
    try:
        from .rank import main
    except Exception as error:
        diagnosis = explain_exception("the worker", "importing torch", error, reporter)
        reporter.send(report_pb2.Report(diagnosis=diagnosis.message))
        os._exit(1)
    reporter.send(report_pb2.Report(ready=report_pb2.Ready()))
    gc.freeze()  # Otherwise a collection in a rank would copy every page that it visits.
    gc.enable()
    return main


def _serve_requests(parent: socket.socket, rank_main: RankMain, ranks: dict[int, int]) -> None:
    """Returns when the parent has ended."""
    ranks_stdin, own_end = os.pipe()  # It closes when this process ends, and so ends the ranks.
    while True:
        _report_exits(ranks)
        if not select.select([parent], [], [], POLL_SECONDS)[0]:
            continue
        header, fds, _, _ = socket.recv_fds(parent, NUMBER.size, 3)
        if not header:
            return
        name, env = json.loads(parent.recv(NUMBER.unpack(header)[0], socket.MSG_WAITALL))
        output, channel, status_pipe = fds
        if not (pid := os.fork()):
            unneeded = (parent.detach(), own_end, status_pipe, *ranks.values())
            _become_rank(rank_main, name, env, Streams(ranks_stdin, output, channel, unneeded))
        ranks[pid] = status_pipe
        os.write(status_pipe, NUMBER.pack(pid))
        os.close(output)
        os.close(channel)


def _report_exits(ranks: dict[int, int]) -> None:
    for pid in list(ranks):
        has_ended, status = os.waitpid(pid, os.WNOHANG)
        if has_ended:
            with os.fdopen(ranks.pop(pid), "wb") as pipe:
                pipe.write(NUMBER.pack(os.waitstatus_to_exitcode(status)))


def _become_rank(rank_main: RankMain, name: str, env: dict[str, str], streams: Streams) -> NoReturn:
    try:
        streams.adopt()
        os.environ.update(env)
        ctypes.CDLL(None).prctl(_PR_SET_NAME, name.encode())  # For `top`. The command line stays that of this process.
        rank_main(streams.channel)
    except BaseException as error:
        print(error, file=sys.stderr, flush=True)
    os._exit(1)


if __name__ == "__main__":
    _main(socket.socket(fileno=spawned_channel()))
