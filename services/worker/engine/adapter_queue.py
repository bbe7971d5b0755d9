"""Where a sequence waits until its adapter is on the device. Meanwhile it holds up no other sequence."""

import bisect
from collections.abc import Callable

from ..cache.adapter_slots import AdapterSlots
from .sequence import PRIORITY, Sequence
from .step import Step

# If no slot comes free within this many steps, one is drained, so that popular adapters cannot starve the others.
_STEPS_BEFORE_DRAINING = 128


class AdapterQueue:
    def __init__(self, slots: int) -> None:
        self.slots = AdapterSlots[Sequence](slots)
        self.waiting: list[Sequence] = []  # Most urgent first, then oldest.
        self._blocked_steps = 0
        self._draining: int | None = None

    def add(self, sequence: Sequence) -> None:
        bisect.insort(self.waiting, sequence, key=PRIORITY)

    def release(self, sequence: Sequence) -> None:
        if sequence.adapter_slot >= 0:
            self.slots.release(sequence.adapter_slot, sequence)
            sequence.adapter_slot = -1

    def page_in(self, step: Step, running: list[Sequence], withdraw: Callable[[Sequence], None]) -> list[Sequence]:
        """Give adapters slots, and have the step write more of them. Return the sequences that can now be scheduled.

        Call it once for each step. `withdraw` takes a less urgent sequence back from the scheduler.
        """
        self._claim_slots(withdraw)
        step.adapter_writes = self.slots.take_writes(is_idle=not running)
        return self._take_ready()

    @staticmethod
    def are_used_in(step: Step, running: list[Sequence]) -> bool:
        return not {each.slot for each in running if each.adapter}.isdisjoint(step.slots)

    def _claim_slots(self, withdraw: Callable[[Sequence], None]) -> None:
        is_blocked = False
        for sequence in [each for each in self.waiting if each.adapter_slot < 0]:
            assert sequence.adapter
            if is_blocked and self.slots.find(sequence.adapter) in (None, self._draining):
                continue
            if not self._claim(sequence) and not (self._evacuate_for(sequence, withdraw) and self._claim(sequence)):
                is_blocked = True
        self._blocked_steps = self._blocked_steps + 1 if is_blocked else 0
        if self._blocked_steps < _STEPS_BEFORE_DRAINING:
            self._draining = None
        elif self._draining is None:
            self._draining = min(range(len(self.slots)), key=lambda slot: len(self.slots.users(slot)))

    def _take_ready(self) -> list[Sequence]:
        """Those whose adapters are whole. They keep their slots until `release`."""
        ready, others = list[Sequence](), list[Sequence]()
        for each in self.waiting:
            (ready if each.adapter_slot >= 0 and self.slots.is_filled(each.adapter_slot) else others).append(each)
        self.waiting = others
        return ready

    def _claim(self, sequence: Sequence) -> bool:
        assert sequence.adapter
        is_new = self.slots.find(sequence.adapter) is None
        if (slot := self.slots.claim(sequence.adapter, sequence)) is None:
            return False
        sequence.adapter_slot = slot
        if is_new:
            self._draining = None
        return True

    def _evacuate_for(self, urgent: Sequence, withdraw: Callable[[Sequence], None]) -> bool:
        """Empty a slot whose users are all less urgent, if there is one."""
        by_slot = map(self.slots.users, range(len(self.slots)))
        if not (yielding := [users for users in by_slot if all(each.priority > urgent.priority for each in users)]):
            return False
        for sequence in min(yielding, key=len):
            self.release(sequence)
            if sequence not in self.waiting:
                withdraw(sequence)
                self.add(sequence)
        return True
