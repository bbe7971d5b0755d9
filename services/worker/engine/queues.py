"""Where each sequence is, and how it moves: from waiting to running, back again by preemption, and out at its end.

A running sequence holds a row of the slot table and its blocks in the KV cache. A waiting one holds neither.
"""

import bisect
from collections import deque

from ..cache.manager import CacheManager, NewBlocks
from .adapter_queue import AdapterQueue
from .sequence import PRIORITY, Sequence

_BEFORE_ALL = -(1 << 63)


class Queues:
    """The scheduler's state. `Scheduler` adds the policy."""

    def __init__(self, cache: CacheManager, max_sequences: int, adapter_slots: int) -> None:
        self.cache, self.max_sequences = cache, max_sequences
        self.running: list[Sequence] = []  # Most urgent first, then oldest.
        self.waiting: deque[Sequence] = deque()  # Likewise.
        self.adapters = AdapterQueue(adapter_slots)  # A sequence waits there first, until its adapter is on the device.
        # Taken out of `waiting` because they lack an image's features. The caller takes them, and adds them again.
        self.waiting_for_images: list[Sequence] = []
        self.isolated: dict[Sequence, int] = {}  # With their own priorities. While there are any, no other is fed.
        self.preemptions = 0
        self._free_slots = list(reversed(range(max_sequences)))

    def add(self, sequence: Sequence) -> None:
        if sequence.adapter and sequence.adapter_slot < 0:
            self.adapters.add(sequence)
        elif self.waiting and sequence.priority < self.waiting[-1].priority:
            bisect.insort(self.waiting, sequence, key=PRIORITY)
        else:
            self.waiting.append(sequence)

    def preempt(self, sequence: Sequence | None = None) -> Sequence:
        """Make a running sequence wait again, ahead of others of its priority. By default, it is the last one."""
        preempted = self.running.pop(self.running.index(sequence) if sequence else -1)
        self._evict(preempted)
        bisect.insort_left(self.waiting, preempted, key=PRIORITY)
        self.preemptions += 1
        return preempted

    def finish(self, sequence: Sequence) -> None:
        """End a sequence and free what it holds. Steps run in order, so one in flight harms no later owner."""
        sequence.finished = True
        self.isolated.pop(sequence, None)
        self.adapters.release(sequence)
        if sequence.slot >= 0:
            self.running.remove(sequence)
            self._evict(sequence)
        else:
            (self.adapters.waiting if sequence in self.adapters.waiting else self.waiting).remove(sequence)

    def isolate(self, sequence: Sequence) -> None:
        """Add a sequence. Until it finishes or `end_isolation` is called, those that are not isolated stand still.

        This is how a worker runs a request that may have crashed another: if it crashes too, the cause is known.
        """
        self.isolated[sequence], sequence.priority = sequence.priority, _BEFORE_ALL
        self.add(sequence)

    def end_isolation(self, sequence: Sequence) -> None:
        sequence.priority = self.isolated.pop(sequence)
        self.running.sort(key=PRIORITY)
        self.waiting = deque(sorted(self.waiting, key=PRIORITY))

    def _admit(self, sequence: Sequence) -> list[NewBlocks] | None:
        """Start the first waiting sequence, and return its block table. None means that the cache has no room."""
        if (new_blocks := self.cache.admit(sequence, self._free_slots[-1])) is None:
            return None
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
        sequence.slot = self._free_slots.pop()
        bisect.insort(self.running, self.waiting.popleft(), key=PRIORITY)
        return new_blocks

    def _withdraw(self, sequence: Sequence) -> None:
        """Take a sequence out of `running` or `waiting`, so that it can wait for its adapter again."""
        if sequence.slot >= 0:
            self.preempt(sequence)
        self.waiting.remove(sequence)

    def _evict(self, sequence: Sequence) -> None:
        self.cache.release(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.draft, sequence.has_last_mask, sequence.decode_rows = -1, [], False, None
        sequence.refed = 0
