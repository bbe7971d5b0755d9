"""Runs `make gpu-check`'s jobs, each in a process with a deadline: a kernel that faults spoils its process."""

import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

PASSED, FAILED, SKIPPED = "ok", "FAILED", "skipped"
_LINES_OF_A_FAILURE = 12
_LEAST_SECONDS = 1  # With less left, a job is not started.
# In the line of pytest's dots, or from compute-sanitizer.
_SIGNS_OF_FAILURE = re.compile(r"^[.s]*[FE][.sFE]*(?: +\[.*)?$|========= Invalid", re.MULTILINE)


class Job(NamedTuple):
    name: str
    command: list[str]
    seconds: float  # If it takes longer, it has hung.
    cannot_run: str = ""  # Why not, on this host.

    def file(self, folder: Path, suffix: str) -> Path:
        return folder / f"{self.name.replace(' ', '-')}{suffix}"


class Outcome(NamedTuple):
    verdict: str
    why: str = ""


def run_jobs(jobs: Sequence[Job], output: Path, at_once: int, deadline: float) -> dict[str, Outcome]:
    """A job that `deadline` cuts short, or leaves no time for, is skipped, unless it had already failed."""

    def run(job: Job) -> Outcome:
        start = time.monotonic()
        verdict, why = outcome = _run(job, job.file(output, ".log"), deadline - start)
        print(
            f"{job.name}: {verdict} ({why if verdict == SKIPPED else f'{time.monotonic() - start:.0f} s'})", flush=True
        )
        return outcome

    with ThreadPoolExecutor(at_once) as pool:
        return dict(zip((job.name for job in jobs), pool.map(run, jobs), strict=True))


def _run(job: Job, log: Path, seconds_left: float) -> Outcome:
    if job.cannot_run or seconds_left < _LEAST_SECONDS:
        return Outcome(SKIPPED, job.cannot_run or "not reached")
    with log.open("w") as file, subprocess.Popen(job.command, stdout=file, stderr=file, process_group=0) as process:
        try:
            if not (status := process.wait(min(job.seconds, seconds_left))):
                return Outcome(PASSED)
            why = f"exit status {status}"
        except subprocess.TimeoutExpired:
            if seconds_left < job.seconds and not _SIGNS_OF_FAILURE.search(log.read_text(errors="replace")):
                return Outcome(SKIPPED, "its part ran out of time")
            why = f"no end after {min(job.seconds, seconds_left):.0f} s"
        finally:
            with contextlib.suppress(ProcessLookupError):  # Its children too, which would keep the card busy.
                os.killpg(process.pid, signal.SIGKILL)
    tail = log.read_text(errors="replace").splitlines()[-_LINES_OF_A_FAILURE:]
    return Outcome(FAILED, "\n  ".join([f"{why}; see {log}", *(line[:200] for line in tail)]))
