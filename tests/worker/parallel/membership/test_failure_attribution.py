"""Which rank or machine is blamed for a failure, and when none must be."""

import pytest

from tokenyard.common.errors import Diagnosis
from tokenyard.common.lifecycle.heartbeat import HEARTBEAT_SECONDS, IDLE, SERVING, WAITING, WORKING
from tokenyard.protocol.group_pb2 import MemberMessage
from tokenyard.protocol.report_pb2 import Heartbeat
from tokenyard.worker.parallel.layout import Layout
from tokenyard.worker.parallel.membership.failure_attribution import FailureAttribution
from tokenyard.worker.parallel.membership.roster import CONNECTING, MemberId, Roster, Timeouts

MACHINES, RANKS = [MemberId("machine", n) for n in range(2)], [MemberId("rank", n) for n in range(4)]


def make_group():
    group = FailureAttribution(Roster(Layout(2, 2, 2), {}, Timeouts(serving=10, starting=600)))
    assert not any(group.join(who, {}) for who in MACHINES + RANKS)
    return group


def run(group, seconds, activities=(IDLE,) * 4, phase=SERVING, silent=(), moving=(), steps=(0,) * 4):
    """Return when the group ended and why, or None."""
    for tick in range(int(seconds / HEARTBEAT_SECONDS)):
        for who in set(MACHINES) - set(silent):
            group.hear(who, MemberMessage(heartbeat=Heartbeat(activity=IDLE)))
        for who, activity, count in zip(RANKS, activities, steps, strict=True):
            if who not in silent:
                heartbeat = Heartbeat(phase=phase, activity=activity, steps=count, progress=tick * (who in moving))
                group.hear(who, MemberMessage(heartbeat=heartbeat))
        group.tick()
        if group.state.ended:
            return (tick + 1) * HEARTBEAT_SECONDS, group.state.diagnosis.error
    return None


def fault(error):
    return Diagnosis(error, where="", because="", fix="").message


@pytest.mark.parametrize("phase", [SERVING, "loading the weights"])
def test_neither_rest_nor_slow_work_is_a_fault(phase):
    assert run(make_group(), 2000, phase=phase) is None
    assert run(make_group(), 2000, (WAITING, WAITING, WORKING, IDLE), phase, moving=RANKS[2:3]) is None


@pytest.mark.parametrize(
    ("state", "verdict"),
    [
        ({"activities": (WAITING, WAITING, WAITING, WORKING)}, (10, "rank 3 (stage 1, machine 1) has stalled")),
        (
            {"activities": (WAITING, WAITING, WAITING, IDLE), "steps": (5, 5, 5, 4)},
            (10, "rank 3 (stage 1, machine 1) has stalled"),
        ),
        ({"activities": (WAITING,) * 4}, (10, "all 4 ranks have stalled")),
        ({"activities": (WAITING,) * 4, "phase": CONNECTING}, (90, "all 4 ranks have stalled")),
        (
            {"activities": (WORKING, *[WAITING] * 3), "phase": "loading"},
            (600, "rank 0 (stage 0, machine 0) has stalled"),
        ),
    ],
)
def test_a_stall_is_blamed_on_the_rank_that_the_others_wait_for(state, verdict):
    assert run(make_group(), 999, **state) == verdict


@pytest.mark.parametrize(
    ("silent", "error"),
    [([RANKS[1]], "lost rank 1 (stage 0, machine 0)"), ([*RANKS[2:], MACHINES[1]], "lost machine 1 (ranks 2 to 3)")],
)
def test_silence_is_blamed_on_the_machine_only_if_that_is_silent_too(silent, error):
    run(group := make_group(), 1, (WAITING,) * 4)
    run(group, 0.5, (WAITING,) * 4, silent=set(silent) - set(MACHINES))
    seconds, said = run(group, 99, (WAITING,) * 4, silent=silent)
    assert said == error and seconds <= 10


def test_a_failed_exchange_waits_for_a_first_cause_and_stands_in_for_one():
    for cause, verdict in ((None, (1, "exchange")), (fault("cause"), (HEARTBEAT_SECONDS, "cause"))):
        (group := make_group()).hear(RANKS[0], MemberMessage(exchange_failure=fault("exchange")))
        assert run(group, 1) is None
        if cause:
            group.hear(MACHINES[1], MemberMessage(failure=cause))
            group.hear(MACHINES[0], MemberMessage(failure=fault("later")))
        assert run(group, 9) == verdict


def test_a_stray_member_does_not_end_a_whole_group():
    group = make_group()
    strays = [(MACHINES[1], {}), (MACHINES[1], {"--dtype": "float16"}), (MemberId("machine", 7), {}), (RANKS[0], {})]
    assert all(group.join(*stray) for stray in strays) and run(group, 20) is None
