"""Keeps in host memory what the device evicts, and brings it back. A key that returns to the device leaves the tier.

A long prefix moves over several steps, so that the running sequences are not held up. Between steps its blocks are
idle like any others, so a sequence that waits for them holds nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from .block_pool import BlockPool, Key

_TIMES_MORE_WHEN_IDLE = 16


@dataclass(slots=True)
class Progress:
    """How far the tier has got in making room on the device for one waiting sequence."""

    emptied: int = 0  # How many blocks were empty when a step last made room for it.


class HostTier:
    def __init__(self, device: BlockPool, slots: int, blocks_per_step: int) -> None:
        self.pool = BlockPool(slots)  # Every entry is a bundle, if only of one slot.
        self.restored_blocks = 0
        self._device, self._blocks_per_step = device, blocks_per_step
        self._moved = 0  # How many blocks this step has moved for waiting sequences.
        self._saves: dict[int, int] = {}
        self._loads: dict[int, int] = {}
        self._loaded: list[Key] = []
        self._held_on_device: list[int] = []  # These two are kept from eviction until the step has been planned.
        self._held_here: list[int] = []
        device.on_eviction = self._save

    def restore(self, keys: Sequence[Key], fresh: int, progress: Progress, is_idle: bool) -> bool:
        """Work towards having these on the device, and room for `fresh` more blocks. Return whether that is so now.

        Each key must be in one of the two places, and the device must have enough blocks available.
        """
        device, budget = self._device, self._blocks_per_step * (_TIMES_MORE_WHEN_IDLE if is_idle else 1)
        on_device = device.cached_keys()
        if not (away := [key for key in keys if key not in on_device]) and fresh - device.empty <= budget:
            return True
        self._held_on_device += device.hold(keys)
        self._held_here += self.pool.hold(away)
        for key in away:
            slots = self.pool.blocks_of(key)
            if self._moved >= budget or slots[0] in self._saves:
                return False
            blocks = device.adopt(key, len(slots))
            self._held_on_device.append(blocks[0])
            self._loads.update(zip(slots, blocks, strict=True))
            self._loaded.append(key)
            self._moved += len(blocks)
        # Admission takes all of a prompt's blocks at once, and one step must not have to save that many.
        # What others have taken meanwhile is made up for outside the budget, or a steady flow of them would starve it.
        while device.empty < min(progress.emptied, fresh, device.available):
            device.evict()
        while fresh - device.empty > budget - self._moved and device.available > device.empty:
            if self._moved >= budget:
                progress.emptied = device.empty
                return False
            self._moved += device.evict()
        return True

    def end_step(self) -> tuple[dict[int, int], dict[int, int]]:
        """Call it after the step's last allocation. Return its saves and its loads."""
        saves, loads = self._saves, self._loads
        self._device.release(self._held_on_device)
        self.pool.release(self._held_here)
        for key in self._loaded:
            self.pool.release(self.pool.withdraw(key))
        self.restored_blocks += len(loads)
        self._saves, self._loads, self._loaded, self._held_on_device, self._held_here = {}, {}, [], [], []
        self._moved = 0
        return saves, loads

    def _save(self, key: Key, blocks: list[int]) -> None:
        pool = self.pool
        if key in pool.cached_keys():  # It was computed again, or came from another worker.
            pool.release(pool.hold([key]))
        elif len(blocks) <= pool.available:
            slots = pool.adopt(key, len(blocks))
            pool.release(slots[:1])
            self._saves.update(zip(slots, blocks, strict=True))
