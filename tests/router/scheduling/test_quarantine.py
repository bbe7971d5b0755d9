"""Which request is blamed for a crash, with a stand-in for the worker's side of a quarantine."""

import math
import random
from dataclasses import dataclass, field

import pytest

from tokenyard.router.records.suspicion import QUARANTINE_TOKENS, Suspicion
from tokenyard.router.scheduling.quarantine import CrashHistory, judge_crash


@dataclass(eq=False)
class Held:
    generated: list = field(default_factory=list)
    suspicion: Suspicion = field(default_factory=Suspicion)


def crash(held):
    guilty = judge_crash(held)
    for each in held:
        each.suspicion.is_quarantined = False
    return guilty


def groups_of(held):
    ids = dict.fromkeys(each.suspicion.group for each in held if each.suspicion.group)
    return [[each for each in held if each.suspicion.group == group] for group in ids]


def begin_quarantine(group):
    for each in group:
        each.suspicion.is_quarantined = True


@pytest.mark.parametrize("count", [1, 2, 4, 5, 37, 256])
def test_the_culprit_is_found_in_few_crashes_and_few_quarantines(count):
    for culprit in random.Random(count).sample(range(count), min(count, 5)):
        held, crashes, quarantines = [Held() for _ in range(count)], 1, 0
        while not (guilty := crash(held)):
            crashes += 1
            for group in groups_of(held):
                begin_quarantine(group)
                quarantines += 1
                if held[culprit] in group:
                    break
                for each in group:
                    each.generated += [0] * QUARANTINE_TOKENS
        rounds = max(1, math.ceil(math.log(count, 4)))
        assert guilty == [held[culprit]] and crashes <= 2 + rounds and quarantines <= 4 * rounds


def test_crashes_with_progress_between_them_put_nobody_quarantined():
    held = [Held() for _ in range(100)]
    for _ in range(10):
        assert not crash(held) and not groups_of(held)
        for each in held:
            each.generated += [0] * QUARANTINE_TOKENS


def test_an_answer_that_moved_during_its_quarantine_is_suspected_again_but_not_for_ever():
    (answer,) = held = [Held()]
    assert not crash(held) and not crash(held)
    verdicts = []
    for _ in range(3):
        begin_quarantine(held)
        answer.generated.append(0)
        verdicts.append(crash(held))
    assert verdicts == [[], [], held]


@pytest.mark.parametrize(("places", "is_suspected"), [([9, 20, 4, 30], False), ([9, 10], True), ([0, 9] * 3, True)])
def test_crashes_at_different_places_in_a_long_prompt_excuse_it_but_not_for_ever(places, is_suspected):
    (answer,) = held = [Held()]
    for place in places:
        answer.suspicion.prompt_steps = place
        assert not crash(held)
    assert bool(groups_of(held)) == is_suspected


@pytest.mark.parametrize(("unrelated", "crashes"), [(0, 3), (1, 4), (50, 7)])
def test_while_workers_die_of_other_causes_it_takes_more_crashes_to_blame_a_request(unrelated, crashes):
    history = CrashHistory()
    for _ in range(unrelated):
        history.judge([Held()])
    for _ in range(2):  # A culprit's own crashes raise no doubt about the next.
        (answer,) = held = [Held()]
        while not history.judge(held):
            answer.suspicion.is_quarantined = bool(answer.suspicion.group)
        assert answer.suspicion.crashes == crashes
