"""How a parent tells slow from dead, and what it keeps of its children's output."""

import asyncio
import os
import tempfile
from pathlib import Path

import pytest

from tokenyard.common.errors import Diagnosis
from tokenyard.common.lifecycle import shutdown
from tokenyard.common.lifecycle.watchdog import watch_loop
from tokenyard.protocol.report_pb2 import Heartbeat
from tokenyard.supervision.children import postmortem
from tokenyard.supervision.children.monitor import Usage, Vigil
from tokenyard.supervision.console.log_file import LogFile


def seconds_until_hung(beat=None, usage=lambda second: Usage(), is_ready=False, may_wait=False):
    vigil = Vigil()
    for second in range(1, 3600):
        if beat:
            vigil.hear(beat(second))
        if vigil.judge(1, usage(second), 30, is_ready, may_wait):
            return second
    return None


def steady(second):
    return Heartbeat(phase="loading")


def computing(second):
    return Usage(cpu_seconds=second / 10)


@pytest.mark.parametrize(
    ("life", "seconds"),
    [
        ({"beat": lambda second: Heartbeat(progress=second // 100)}, None),
        ({"beat": lambda second: Heartbeat(waiting=True)}, None),
        ({"beat": steady, "may_wait": True}, None),
        ({"beat": steady, "is_ready": True}, None),
        ({"usage": lambda second: Usage(disk_bytes=second // 100)}, None),
        ({"beat": steady}, 150),
        ({"beat": steady, "usage": lambda second: Usage(cpu_seconds=second / 200)}, 150),
        ({"may_wait": True}, 150),
        ({"beat": steady, "usage": computing}, 600),
        ({"usage": lambda second: Usage(is_stopped=True)}, 30),
        ({"is_ready": True}, 30),
        ({"is_ready": True, "usage": computing}, 120),
    ],
)
def test_slow_is_told_from_dead(life, seconds):
    assert seconds_until_hung(**life) == seconds


def test_an_event_loop_that_is_held_up_ends_its_service_and_says_where():
    async def hold_up():
        watching = asyncio.create_task(watch_loop("router", 0.5))
        await asyncio.sleep(0)
        diagnosis = shutdown.requests.get(timeout=120)
        watching.cancel()
        return str(diagnosis)

    said = asyncio.run(hold_up())
    assert "error: the router hangs" in said and "in hold_up" in said


def fault():
    return Diagnosis("it broke", where="", because="", fix="")


def test_the_log_keeps_the_end_of_a_flood_in_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    log = LogFile()
    assert not log.attach(fault()).message.log
    for turn in range(2):
        log.add("worker", ("x" * 4000 + "\n") * 300 + f"\x1b[2Jlast {turn}")
        path = Path(log.attach(fault()).message.log)
        assert path.read_text().endswith(f"worker: \\x1b[2Jlast {turn}\n") and path.stat().st_size <= 1 << 20
    assert os.listdir(tmp_path) == [path.name]


def test_a_diagnosis_needs_nowhere_to_write(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    (log := LogFile()).add("worker", "words")
    assert str(log.attach(fault())) == str(fault())


def test_the_first_version_of_control_groups_counts_oom_kills_too(tmp_path, monkeypatch):
    monkeypatch.setattr(postmortem, "CGROUPS", tmp_path)
    (tmp_path / "memory").mkdir()
    (tmp_path / "memory" / "memory.oom_control").write_text("oom_kill_disable 0\nunder_oom 0\noom_kill 3\n")
    errors = [postmortem.explain_status("it", "", -9, before, []).message.error for before in (2, 3)]
    assert errors == ["it ran out of memory", "it ended unexpectedly"]
