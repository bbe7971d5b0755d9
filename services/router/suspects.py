"""Finds the request that crashes workers, among those that a crash took down, without blaming the others.

A request that crashes workers does so at the same token each time, so one that has got further since the last crash is
innocent. So is one that was at quite another place in its prompt. The rest are split into groups, and a worker tries
one group at a time while all else stands still. A group that it crashes on is split again.
"""

import itertools
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

TRIAL_TOKENS = 16

_CRASHES_BEFORE_TRIAL = 2
_GROUPS = 4  # Each round costs a worker's restart, and halves would take twice as many rounds.
_MOST_CRASHES_ALONE = 3
_MOST_DOUBTS = (
    4  # While workers also die of other causes, one may die during any trial. Each such death asks for another.
)
_SECONDS_OF_DOUBT = 600
_MOST_EXCUSES = 4  # A prompt starts again after each crash, so its place is no progress, and excuses it only so often.
_group_ids = itertools.count(1)


@dataclass(slots=True)
class Suspicion:
    crashes: int = 0
    crashes_alone: int = 0
    length: int = -1  # The answer's, at the last crash.
    prompt_steps: int = 0  # How far its worker has got with its prompt.
    prompt_steps_at_crash: int = 0
    excuses: int = 0
    group: int = 0  # 0 until it is a suspect.
    is_alone: bool = False
    is_quarantined: bool = False  # Its worker has said that nothing runs but its group.


class Suspect(Protocol):
    suspicion: Suspicion
    generated: list[int]


S = TypeVar("S", bound=Suspect)


def acquit_if_further(answer: Suspect) -> None:
    if answer.suspicion.crashes and len(answer.generated) >= answer.suspicion.length + TRIAL_TOKENS:
        answer.suspicion = Suspicion(prompt_steps=answer.suspicion.prompt_steps)


def _excuse_if_elsewhere(answer: Suspect) -> None:
    """The step that crashed is never reported, and the one before it may not be."""
    own = answer.suspicion
    if own.crashes and own.excuses < _MOST_EXCUSES and abs(own.prompt_steps - own.prompt_steps_at_crash) > 2:
        answer.suspicion = Suspicion(prompt_steps=own.prompt_steps, excuses=own.excuses + 1)


class CrashHistory:
    """The recent crashes of one model's workers for which no request has been blamed."""

    def __init__(self) -> None:
        self._times: deque[float] = deque()

    def judge(self, lost: Sequence[S]) -> list[S]:
        self._times.append(now := time.monotonic())
        while self._times[0] < now - _SECONDS_OF_DOUBT:
            self._times.popleft()
        guilty = judge_crash(lost, len(self._times))
        for _ in range(min(sum(answer.suspicion.crashes for answer in guilty), len(self._times))):
            self._times.pop()
        return guilty


def judge_crash(lost: Sequence[S], recent_crashes: int = 0) -> list[S]:
    """Return those that are to blame for it. There is at most one."""
    for answer in lost:
        acquit_if_further(answer)
        _excuse_if_elsewhere(answer)
    guilty, ungrouped = [], []
    for answer in [each for each in lost if each.suspicion.is_quarantined] or lost:
        own, length = answer.suspicion, len(answer.generated)
        was_alone = own.is_quarantined and own.is_alone
        own.crashes, own.crashes_alone = own.crashes + 1, own.crashes_alone + was_alone
        doubts = min(max(recent_crashes - own.crashes, 0), _MOST_DOUBTS)
        if was_alone and own.crashes_alone >= doubts + (1 if length == own.length else _MOST_CRASHES_ALONE):
            guilty.append(answer)
        elif own.is_quarantined or (own.crashes >= _CRASHES_BEFORE_TRIAL and not own.group):
            ungrouped.append(own)
        own.length, own.prompt_steps_at_crash = length, own.prompt_steps
    for group in (ungrouped[first::_GROUPS] for first in range(_GROUPS)):
        group_id = next(_group_ids)
        for own in group:
            own.group, own.is_alone = group_id, len(group) == 1
    return guilty
