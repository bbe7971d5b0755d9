"""Runs the requests that a router suspects of crashing workers, a group at a time, while all others stand still.

The router blames a crash on the group that is in quarantine. So no other request's step may be in flight from when the
router hears that a quarantine has begun until it has the group's tokens.
"""

import threading
from typing import NamedTuple

from ...protocol import worker_pb2
from ..engine.engine import Engine
from ..engine.sequence import Sequence
from .streams import RouterStream

_SECONDS_TO_ANNOUNCE = 1


class _Suspicion(NamedTuple):
    group: object
    cleared_at: int  # The length at which the sequence leaves quarantine.


class Quarantine:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._scheduler = engine, engine.scheduler
        self.waiting: dict[Sequence, _Suspicion] = {}
        self.preparing: set[Sequence] = set()  # Their quarantine has begun, with their grammars and their images.
        self._current: dict[Sequence, _Suspicion] = {}
        self._stream: RouterStream | None = None  # The current group's. Its last tokens may not have been sent yet.

    @property
    def allows_a_step(self) -> bool:
        return not self.preparing and bool(self._scheduler.isolated or not self.waiting)

    @property
    def is_in_use(self) -> bool:
        return bool(self.waiting or self._current)

    def add(self, sequence: Sequence, request: worker_pb2.WorkRequest) -> None:
        group = (sequence.key.stream, request.quarantine_group) if request.quarantine_group else sequence
        self.waiting[sequence] = _Suspicion(group, len(sequence.tokens) + request.quarantine_tokens)

    def cancel(self, sequence: Sequence) -> bool:
        """Return whether it was still waiting for its turn, and so is nowhere else."""
        self.preparing.discard(sequence)
        return self.waiting.pop(sequence, None) is not None

    def note_preparing(self, sequence: Sequence) -> None:
        """One that is preempted within its group may need its images again."""
        if sequence in self._scheduler.isolated:
            self._scheduler.end_isolation(sequence)
            self.preparing.add(sequence)

    def next_group(self, streams: list[RouterStream]) -> list[Sequence]:
        """Call it before each step. The caller prepares those returned, and then isolates them."""
        scheduler = self._scheduler
        for sequence in [each for each in scheduler.isolated if len(each.tokens) >= self._current[each].cleared_at]:
            scheduler.end_isolation(sequence)
        if scheduler.isolated or self.preparing:
            return []
        if self._stream and self._stream in streams:
            _await_sent(self._stream)
        self._stream, self._current = None, {}
        return self._begin() if self.waiting and not self._engine.has_steps_in_flight else []

    def _begin(self) -> list[Sequence]:
        group = next(iter(self.waiting.values())).group
        members = [each for each, suspicion in self.waiting.items() if suspicion.group == group]
        for sequence in members:
            self._current[sequence] = self.waiting.pop(sequence)
            stream, request_id, attempt, position, _ = sequence.key
            stream.send_detail(request_id, attempt, position, worker_pb2.StepDetail(quarantined=True))
        _await_sent(stream)
        self._stream, self.preparing = stream, set(members)
        return members


def _await_sent(stream: RouterStream) -> None:
    stream.outbox.put(sent := threading.Event())
    sent.wait(_SECONDS_TO_ANNOUNCE)
