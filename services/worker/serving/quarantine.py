"""Runs the requests that a router suspects of crashing workers, a group at a time, while all others stand still.

The router blames a crash on the group that is on trial. So no other's step may be in flight from when the router hears
of the trial until it has the trial's tokens.
"""

import threading
from typing import NamedTuple

from ...protocol import worker_pb2
from ..engine.engine import Engine
from ..engine.scheduler import Scheduler
from ..engine.sequence import Sequence
from .frames import RouterStream

_SECONDS_TO_ANNOUNCE = 1


class _Charge(NamedTuple):
    group: object
    passes_at: int  # A length.


class Trials:
    def __init__(self) -> None:
        self.waiting: dict[Sequence, _Charge] = {}
        self.preparing: set[Sequence] = set()  # Their trial has begun, with their grammars and their images.
        self._quarantined: dict[Sequence, _Charge] = {}
        self._stream: RouterStream | None = None  # It may not have been sent the end of its trial yet.

    def add(self, sequence: Sequence, request: worker_pb2.WorkRequest) -> None:
        group = (sequence.key.stream, request.quarantine_group) if request.quarantine_group else sequence
        self.waiting[sequence] = _Charge(group, len(sequence.tokens) + request.quarantine_tokens)

    def may_launch(self, scheduler: Scheduler) -> bool:
        return not self.preparing and bool(scheduler.isolated or not self.waiting)

    def note_preparing(self, sequence: Sequence, scheduler: Scheduler) -> None:
        """One that is preempted within its group may need its images again."""
        if sequence in scheduler.isolated:
            scheduler.end_isolation(sequence)
            self.preparing.add(sequence)

    def next_group(self, engine: Engine, streams: list[RouterStream]) -> list[Sequence]:
        """Call it before each step. The caller prepares those returned, and then isolates them."""
        scheduler = engine.scheduler
        for sequence in [each for each in scheduler.isolated if len(each.tokens) >= self._quarantined[each].passes_at]:
            scheduler.end_isolation(sequence)
        if scheduler.isolated or self.preparing:
            return []
        if self._stream and self._stream in streams:
            _await_sent(self._stream)
        self._stream, self._quarantined = None, {}
        if not self.waiting or engine.has_steps_in_flight:
            return []
        group = next(iter(self.waiting.values())).group
        members = [each for each, charge in self.waiting.items() if charge.group == group]
        for sequence in members:
            self._quarantined[sequence] = self.waiting.pop(sequence)
            stream, request_id, attempt, position, _ = sequence.key
            stream.send_detail(request_id, attempt, position, worker_pb2.StepDetail(quarantined=True))
        _await_sent(stream)
        self._stream, self.preparing = stream, set(members)
        return members


def _await_sent(stream: RouterStream) -> None:
    stream.outbox.put(sent := threading.Event())
    sent.wait(_SECONDS_TO_ANNOUNCE)
