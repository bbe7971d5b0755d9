"""Whom the watch blames, and when it must not."""

import pytest

from tokenyard.common.errors import Diagnosis
from tokenyard.protocol.group_pb2 import Pulse, Word
from tokenyard.worker.parallel.layout import Layout
from tokenyard.worker.parallel.membership.failure_attribution import Patience, Watch, Who
from tokenyard.worker.parallel.vitals import CONNECTING, IDLE, PULSE_SECONDS, SERVING, WAITING, WORKING

MACHINES, RANKS = [Who("machine", n) for n in range(2)], [Who("rank", n) for n in range(4)]


def make_watch():
    watch = Watch(Layout(2, 2, 2), {}, Patience(serving=10, starting=600))
    assert not any(watch.join(who, {}) for who in MACHINES + RANKS)
    return watch


def run(watch, seconds, activities=(IDLE,) * 4, phase=SERVING, silent=(), moving=(), steps=(0,) * 4):
    """Return when the group ended and why, or None."""
    for tick in range(int(seconds / PULSE_SECONDS)):
        for who in set(MACHINES) - set(silent):
            watch.hear(who, Word(pulse=Pulse(activity=IDLE)))
        for who, activity, count in zip(RANKS, activities, steps, strict=True):
            if who not in silent:
                pulse = Pulse(phase=phase, activity=activity, steps=count, progress=tick * (who in moving))
                watch.hear(who, Word(pulse=pulse))
        watch.tick()
        if watch.ruling.ended:
            return (tick + 1) * PULSE_SECONDS, watch.ruling.diagnosis.error
    return None


def fault(error):
    return Diagnosis(error, where="", because="", fix="").message


@pytest.mark.parametrize("phase", [SERVING, "loading the weights"])
def test_neither_rest_nor_slow_work_is_a_fault(phase):
    assert run(make_watch(), 2000, phase=phase) is None
    assert run(make_watch(), 2000, (WAITING, WAITING, WORKING, IDLE), phase, moving=RANKS[2:3]) is None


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
def test_a_standstill_is_blamed_on_the_rank_that_the_others_wait_for(state, verdict):
    assert run(make_watch(), 999, **state) == verdict


@pytest.mark.parametrize(
    ("silent", "error"),
    [([RANKS[1]], "lost rank 1 (stage 0, machine 0)"), ([*RANKS[2:], MACHINES[1]], "lost machine 1 (ranks 2 to 3)")],
)
def test_silence_is_blamed_on_the_machine_only_if_that_is_silent_too(silent, error):
    run(watch := make_watch(), 1, (WAITING,) * 4)
    run(watch, 0.5, (WAITING,) * 4, silent=set(silent) - set(MACHINES))
    seconds, said = run(watch, 99, (WAITING,) * 4, silent=silent)
    assert said == error and seconds <= 10


def test_an_echo_waits_for_a_first_cause_and_stands_in_for_one():
    for cause, verdict in ((None, (1, "echo")), (fault("cause"), (PULSE_SECONDS, "cause"))):
        (watch := make_watch()).hear(RANKS[0], Word(echo=fault("echo")))
        assert run(watch, 1) is None
        if cause:
            watch.hear(MACHINES[1], Word(failure=cause))
            watch.hear(MACHINES[0], Word(failure=fault("later")))
        assert run(watch, 9) == verdict


def test_a_stray_member_does_not_end_a_whole_group():
    watch = make_watch()
    strays = [(MACHINES[1], {}), (MACHINES[1], {"--dtype": "float16"}), (Who("machine", 7), {}), (RANKS[0], {})]
    assert all(watch.join(*stray) for stray in strays) and run(watch, 20) is None
