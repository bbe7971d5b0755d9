"""A parent and its children: the time limits for hangs, the load permit, restarts and the log file."""

import os
import queue
import tempfile
import time
from pathlib import Path

import pytest

from tests.support.servers import wait_for
from tokenyard.common.errors import Diagnosis
from tokenyard.common.lifecycle.heartbeat import HEARTBEAT_SECONDS, IDLE, WAITING, WORKING
from tokenyard.protocol.report_pb2 import Heartbeat
from tokenyard.supervision.children import postmortem
from tokenyard.supervision.children.backoff import Backoff
from tokenyard.supervision.children.child import Child
from tokenyard.supervision.children.launching import spawn
from tokenyard.supervision.children.monitor import ProcessMonitor, Usage
from tokenyard.supervision.console.log_file import LogFile


def seconds_until_hung(beat=None, usage=lambda second: Usage(), is_ready=False, first=None):
    """`beat` gives each second's heartbeat. `first` is one that arrives before the process falls silent."""
    monitor = ProcessMonitor()
    if first:
        monitor.detector.hear(first)
    for second in range(1, 3600):
        if beat:
            monitor.detector.hear(beat(second))
        if any(monitor.tick(usage(second), 30, is_ready) for _ in range(round(1 / HEARTBEAT_SECONDS))):
            return second
    return None


def steady(second):
    return Heartbeat(phase="loading", activity=WORKING)


def computing(second):
    return Usage(cpu_seconds=second / 10)


@pytest.mark.parametrize(
    ("life", "seconds"),
    [
        ({"beat": lambda second: Heartbeat(activity=WORKING, progress=second // 100)}, None),
        ({"beat": lambda second: Heartbeat(activity=WAITING)}, None),
        ({"beat": lambda second: Heartbeat(activity=IDLE)}, None),
        ({"beat": lambda second: Heartbeat(activity=IDLE), "is_ready": True}, None),
        ({"usage": lambda second: Usage(disk_bytes=second // 100)}, None),
        ({"beat": steady}, 150),
        ({"beat": steady, "usage": lambda second: Usage(cpu_seconds=second / 200)}, 150),
        ({"first": Heartbeat(activity=WAITING)}, 150),
        ({"beat": steady, "usage": computing}, 600),
        ({"usage": lambda second: Usage(is_stopped=True)}, 30),
        ({"is_ready": True}, 30),
        ({"is_ready": True, "usage": computing}, 120),
    ],
)
def test_slow_is_told_from_dead(life, seconds):
    assert seconds_until_hung(**life) == seconds


def test_a_child_loads_only_once_it_is_permitted_and_its_wait_is_no_hang(tiny):
    events = queue.SimpleQueue()
    child = Child("worker", events, spawn("tokenyard", ["worker", f"--model={tiny}", "--max-model-len=64"]))

    def kinds_so_far():
        return {events.get()[1].WhichOneof("event") for _ in range(events.qsize())}

    try:
        wait_for(lambda: child._monitor.detector.heartbeat.activity == WAITING, "the worker to wait for its permit")
        time.sleep(1)
        assert child._monitor.detector.heartbeat.activity == WAITING and not kinds_so_far() & {"progress", "ready"}
        child.permit_loading()
        wait_for(lambda: "ready" in kinds_so_far(), "the worker to load")
    finally:
        child.dismiss()
        child.await_end()
    assert child.status == 0


def test_restarts_back_off_and_end_when_the_service_cannot_start():
    backoff = Backoff()
    assert [backoff.next_delay(1) for _ in range(8)] == [0.5, 1, 2, 4, 8, 16, 30, 30]
    assert backoff.next_delay(3600) == 0.5
    assert [backoff.next_delay(None) for _ in range(5)] == [1, 2, 4, 8, None]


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
