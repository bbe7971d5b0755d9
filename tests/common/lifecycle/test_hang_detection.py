"""The one rule for hangs, and a service's check of its own threads."""

import asyncio

import pytest

from tokenyard.common.lifecycle import shutdown
from tokenyard.common.lifecycle.hang_detector import Hang, HangDetector
from tokenyard.common.lifecycle.heartbeat import HEARTBEAT_SECONDS, IDLE, WAITING, WORKING, Heart
from tokenyard.common.lifecycle.liveness import check_event_loop
from tokenyard.protocol.report_pb2 import Heartbeat


@pytest.mark.parametrize(
    ("heartbeat_at", "hang"),
    [
        (lambda tick: Heartbeat(activity=WORKING, progress=tick), None),
        (lambda tick: Heartbeat(activity=WORKING, steps=tick), None),
        (lambda tick: Heartbeat(activity=WORKING, phase=str(tick)), None),
        (lambda tick: Heartbeat(activity=IDLE), None),
        (lambda tick: Heartbeat(activity=WAITING), None),
        (lambda tick: Heartbeat(activity=WORKING), Hang.STALLED),
        (lambda tick: Heartbeat(activity=WORKING, thread=tick), Hang.STALLED),
        (lambda tick: None if tick else Heartbeat(activity=WAITING), Hang.SILENT),
    ],
)
def test_work_hangs_once_it_has_shown_no_progress_for_its_limit(heartbeat_at, hang):
    detector = HangDetector()
    for tick in range(round(10 / HEARTBEAT_SECONDS)):
        assert detector.check(10) is None
        if heartbeat := heartbeat_at(tick):
            detector.hear(heartbeat)
        detector.tick()
    assert detector.check(10) is hang


def test_waits_nest_and_the_end_of_one_is_progress():
    heart = Heart()
    before = heart.read()
    with heart.waiting():
        with heart.waiting():
            pass
        assert heart.read().activity == WAITING
    assert heart.read().activity == WORKING and heart.read().progress != before.progress


def test_an_event_loop_that_is_held_up_ends_its_service_and_says_where():
    async def hold_up():
        checking = asyncio.create_task(check_event_loop("router", 0.5))
        await asyncio.sleep(0)
        diagnosis = shutdown.requests.get(timeout=120)
        checking.cancel()
        return str(diagnosis)

    said = asyncio.run(hold_up())
    assert "error: the router hangs" in said and "in hold_up" in said
