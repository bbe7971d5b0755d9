"""What a user must be left with, whatever the fault."""

import os
import re
import uuid
from pathlib import Path

import psutil

from tests.support.servers import has_ended, wait_for

MOST_LINES = 25
_MARK = "TOKENYARD_TEST_RUN"


def start(processes, *arguments, env=None, **options):
    """As `processes.start`, with a mark in the environment by which all that the command starts can be found."""
    mark = uuid.uuid4().hex
    process = processes.start(*arguments, env=(env or {}) | {_MARK: mark}, **options)
    process.mark = mark
    return process


def family(process):
    """The living processes that came of this command, even those whose parent has gone."""
    everyone = psutil.process_iter(["environ"])
    return [
        each for each in everyone if (each.info["environ"] or {}).get(_MARK) == process.mark and not has_ended(each)
    ]


def check_screen(output, *causes):
    """`causes` are patterns, which must match from the first `error:` line on. Return that part."""
    assert len(output.splitlines()) <= MOST_LINES and "Traceback" not in output, output
    diagnosis = re.search(r"(?ms)^error: .*", output)
    assert diagnosis and re.search(r"(?m)^  fix: \S", diagnosis[0]), output
    for cause in causes:
        assert re.search(cause, diagnosis[0]), f"{cause!r} is not in:\n{output}"
    return diagnosis[0]


def check_nothing_is_left(process):
    """With no process there is no port. The NCCL double puts the mark in the names of its shared memory."""
    wait_for(lambda: not family(process), "every process to end")
    named = Path("/dev/shm").glob("*") if os.path.isdir("/dev/shm") else ()
    assert not [path for path in named if process.mark in path.name]


def check_failure(process, *causes):
    """For a process from `start`. Return its diagnosis."""
    assert process.wait() > 0, process.output
    check_nothing_is_left(process)
    return check_screen(process.output, *causes)
