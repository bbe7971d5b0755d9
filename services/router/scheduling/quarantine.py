"""Finds the request that crashes workers, without blaming the others that each crash takes down with it.

Such a request crashes a worker at the same token each time. So an answer that has advanced since the last crash is
cleared, and so is one that was at quite another place in its prompt. The rest are suspects, and are split into groups.
A worker runs one group at a time in quarantine, while its other requests wait. A group that crashes it is split again.
"""

import itertools
import time
from collections import deque
from collections.abc import Sequence
from typing import Protocol, TypeVar

from ..records.suspicion import QUARANTINE_TOKENS, Suspicion

_CRASHES_BEFORE_QUARANTINE = 2
_GROUPS = 4  # Each round costs a worker's restart, and two groups would take twice as many rounds.
_CRASHES_ALONE_IF_ADVANCING = 3  # One is enough to blame a suspect that has gained no token since the crash before.
# A worker may die of something else during a quarantine. So for each recent crash that is unexplained, a suspect must
# cause one more by itself before it is blamed.
_MAX_EXTRA_CRASHES = 4
_RECENT_SECONDS = 600
# Prefill restarts after each crash, so being elsewhere in the prompt is no progress, and could clear a request forever.
_MAX_PREFILL_CLEARINGS = 4
_UNREPORTED_STEPS = 2  # The step that crashed is never reported, and the one before it may not be.

_group_ids = itertools.count(1)


class Suspect(Protocol):
    suspicion: Suspicion
    generated: list[int]


S = TypeVar("S", bound=Suspect)


class CrashHistory:
    """The recent crashes of one model's workers for which no request has been blamed."""

    def __init__(self) -> None:
        self._times: deque[float] = deque()

    def judge(self, lost: Sequence[S]) -> list[S]:
        """Note a crash that took down the answers in `lost`, and return the one to blame, if any."""
        self._times.append(now := time.monotonic())
        while self._times[0] < now - _RECENT_SECONDS:
            self._times.popleft()
        guilty = judge_crash(lost, len(self._times))
        explained = sum(answer.suspicion.crashes for answer in guilty)
        for _ in range(min(explained, len(self._times))):
            self._times.pop()
        return guilty


def judge_crash(lost: Sequence[S], recent_crashes: int = 0) -> list[S]:
    """Count a crash against the answers that may have caused it. Return the one to blame, or an empty list."""
    for answer in lost:
        clear_if_advanced(answer)
        _clear_if_elsewhere_in_prompt(answer)
    quarantined = [answer for answer in lost if answer.suspicion.is_quarantined]
    guilty, to_group = [], []
    for answer in quarantined or lost:
        suspicion, tokens = answer.suspicion, len(answer.generated)
        ran_alone = suspicion.is_quarantined and suspicion.is_alone
        suspicion.crashes += 1
        suspicion.crashes_alone += ran_alone
        is_new_suspect = suspicion.crashes >= _CRASHES_BEFORE_QUARANTINE and not suspicion.group
        if ran_alone and suspicion.crashes_alone >= _crashes_to_blame(suspicion, tokens, recent_crashes):
            guilty.append(answer)
        elif suspicion.is_quarantined or is_new_suspect:
            to_group.append(suspicion)
        suspicion.tokens_at_crash, suspicion.prompt_steps_at_crash = tokens, suspicion.prompt_steps
    _split_into_groups(to_group)
    return guilty


def clear_if_advanced(answer: Suspect) -> None:
    old = answer.suspicion
    if old.crashes and len(answer.generated) >= old.tokens_at_crash + QUARANTINE_TOKENS:
        answer.suspicion = Suspicion(prompt_steps=old.prompt_steps)


def _clear_if_elsewhere_in_prompt(answer: Suspect) -> None:
    old = answer.suspicion
    is_elsewhere = abs(old.prompt_steps - old.prompt_steps_at_crash) > _UNREPORTED_STEPS
    if old.crashes and is_elsewhere and old.prefill_clearings < _MAX_PREFILL_CLEARINGS:
        answer.suspicion = Suspicion(prompt_steps=old.prompt_steps, prefill_clearings=old.prefill_clearings + 1)


def _crashes_to_blame(suspicion: Suspicion, tokens: int, recent_crashes: int) -> int:
    """How many workers must crash while the suspect runs alone."""
    usual = 1 if tokens == suspicion.tokens_at_crash else _CRASHES_ALONE_IF_ADVANCING
    unexplained = max(recent_crashes - suspicion.crashes, 0)
    return usual + min(unexplained, _MAX_EXTRA_CRASHES)


def _split_into_groups(suspicions: list[Suspicion]) -> None:
    for first in range(_GROUPS):
        group, group_id = suspicions[first::_GROUPS], next(_group_ids)
        for suspicion in group:
            suspicion.group, suspicion.is_alone = group_id, len(group) == 1
