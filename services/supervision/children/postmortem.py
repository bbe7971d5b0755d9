"""Why a process ended: from its status, its last output and the kernel's counts, or from its exception."""

import contextlib
import re
import signal
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path

from ...common.errors import Diagnosis, brief
from ...common.host import CGROUPS, total_memory
from ...common.lifecycle.reporter import Reporter
from ...common.packages import explain_import
from ...common.units import format_bytes

_MOST_FRAMES, _MOST_LAST_LINES, _MOST_COLUMNS = 5, 3, 200
# The lines of faulthandler's dump.
_THREAD = re.compile(r"(Current thread|Thread) 0x([0-9a-f]+)")
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_FATAL = "Fatal Python error"
_OF_A_DUMP = re.compile(rf"{_THREAD.pattern}|{_FRAME.pattern}|{_FATAL}|Extension modules|Traceback|  <no Python|\s*$")
_SCAFFOLDING = re.compile(r"^<frozen |/(threading|contextlib|cli/main|service_process|worker_supervisor)\.py$")

Frame = tuple[str, int, str]  # A file, a line and a function.


def count_oom_kills() -> int:
    """Count the OOM kills in this process's cgroup (v1 or v2). Inside a container, that is the root cgroup."""
    folders = [CGROUPS, CGROUPS / "memory"]
    with contextlib.suppress(OSError):
        for controller, path in re.findall(r"(?m)^\d+:(memory|):/(.+)", Path("/proc/self/cgroup").read_text()):
            folders.insert(0, CGROUPS / controller / path)
    files = [folder / name for folder in folders for name in ("memory.events", "memory.oom_control")]
    for file in (*files, Path("/proc/vmstat")):
        with contextlib.suppress(OSError):
            if count := re.search(r"(?m)^oom_kill (\d+)", file.read_text()):
                return int(count[1])
    return 0


def explain_status(who: str, phase: str, status: int, oom_kills_before: int, evidence: Sequence[str]) -> Diagnosis:
    if status == -signal.SIGKILL and count_oom_kills() > oom_kills_before:
        return Diagnosis(
            f"{who} ran out of memory",
            where=phase,
            because=f"the kernel's OOM killer ended it; the limit here is {format_bytes(total_memory(CGROUPS))}",
            fix="raise the container's memory limit, or free some; on the CPU, lower --kv-cache-memory-bytes",
        )
    because, fix = f"it exited with status {status}", "start again; if it recurs, report a bug with `tokenyard env`"
    if status < 0:
        because = f"it got signal {-status} ({signal.strsignal(-status)})"
    if status == -signal.SIGKILL:
        because += ", and not from the kernel's OOM killer"
        fix = "look for what sent it: a person, a job's time limit, or a daemon such as systemd-oomd or earlyoom"
    return Diagnosis(f"{who} ended unexpectedly", where=phase, because=because, fix=fix, details=evidence)


def explain_exception(who: str, phase: str, error: BaseException, reporter: Reporter) -> Diagnosis:
    if isinstance(error, Diagnosis):
        return error
    if isinstance(error, ModuleNotFoundError):
        return explain_import(error)
    reporter.transcribe("".join(traceback.format_exception(error)))
    frames = [(each.filename, each.lineno or 0, each.name) for each in traceback.extract_tb(error.__traceback__)]
    return Diagnosis(
        f"{who} failed",
        where=phase,
        because=f"{type(error).__name__}: {brief(error)}",
        fix="if that does not explain it, report a bug with `tokenyard env`",
        details=_short_stack(frames[::-1]),
    )


def stack_in(output: Iterable[str], working_thread: int) -> list[str]:
    """Pick one stack from faulthandler's dump: that of the thread which crashed, or else of the working thread."""
    threads: dict[int, list[Frame]] = {}
    frames: list[Frame] = []
    crashed, is_fatal = None, False
    for line in output:
        is_fatal |= line.startswith(_FATAL)
        if header := _THREAD.match(line):
            frames = threads[int(header[2], 16)] = []
            crashed = frames if is_fatal and header[1] == "Current thread" else crashed
        elif frame := _FRAME.fullmatch(line):
            frames.append((frame[1], int(frame[2]), frame[3]))
    # A signal from another process lands on the main thread. That comes last in the dump, and it only ever waits.
    if crashed and crashed is not frames:
        return _short_stack(crashed)
    return _short_stack(threads.get(working_thread) or frames)


def last_output(output: Iterable[str]) -> list[str]:
    """The last lines that a process printed, without stacks, or NCCL's warnings, which the group quotes itself."""
    lines = [line.strip() for line in output if not _OF_A_DUMP.match(line) and "NCCL WARN" not in line]
    return [f"it wrote: {line[:_MOST_COLUMNS]}" for line in lines[-_MOST_LAST_LINES:]]


def _short_stack(frames: Iterable[Frame]) -> list[str]:
    """`frames` begins with the innermost."""
    places = [f"{name} ({Path(file).name}:{line})" for file, line, name in frames if not _SCAFFOLDING.search(file)]
    return [f"{'from' if depth else 'in'} {place}" for depth, place in enumerate(places[:_MOST_FRAMES])]
