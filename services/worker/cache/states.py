"""Recurrent states, and their snapshots in the prefix cache. Both are made of the KV cache's own blocks.

A state sums up all of its sequence's tokens, so a prefix can be reused only where a snapshot was taken. They are taken
where a later prompt is likely to go on: where this one branches off an earlier one, just before its end, now and then
within a long one, and at the last full block of its answer. The kernels write them on their way through a step.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from .block_pool import BlockPool, Key
from .hits import last_snapshot
from .spec import BLOCK_SIZE

# A slot's state table, as in slot_table.h. The blocks to resume from, its own and a snapshot's follow, in that order.
RESUMED_AT, COMMIT_AT, SNAPSHOT_AT, BLOCK_LISTS = range(4)

_LEAST_GAIN = 2 * BLOCK_SIZE  # Fewer tokens are not worth a snapshot at a branch point, or a step's wait for one.
# A prompt's last tokens open the answer, often with a <think> that the next turn's prompt leaves out.
_ANSWER_OPENING = 8
_SPACING, _LEAST_SPACING = 4, 1024  # Within a prompt: the KV blocks between snapshots take this many times their room.

Entries = list[tuple[int, list[int]]]  # For a slot's state table: each has a first column, and words.


@dataclass(slots=True)
class HeldState:
    """The recurrent state of one running sequence, and the snapshots that it resumes from and will take."""

    source: Key | None  # The snapshot that it resumes from.
    stops: list[int]  # The positions in its prompt that are still to get snapshots, in order.
    blocks: list[int] = field(default_factory=list)
    checkpoint: Key | None = None  # The latest snapshot in its answer, which the next one replaces.
    snapshot_blocks: list[int] | None = None  # Those that its slot names.


class RecurrentStates:
    """Gives running sequences the blocks for their states, and plans each step's snapshots."""

    def __init__(self, pool: BlockPool, blocks: int, group: int) -> None:
        """A state takes that many blocks."""
        self._pool, self._blocks, self.group = pool, blocks, group
        self._spacing = max(_SPACING * blocks * BLOCK_SIZE, _LEAST_SPACING)
        self._admitted: list[int] = []  # This step's new slots, which must forget their last owners' snapshots.
        self._read: list[int] = []  # The snapshots that this step resumes from. It must not write to them.
        self._due: dict[Key, tuple[int, HeldState, int, bool]] = {}  # Slot, state, position, and if it is a checkpoint.

    def match(self, hashes: Sequence[bytes], count: int, prompt_length: int, takes: bool) -> tuple[int, HeldState]:
        """Given how many blocks of keys and values are cached: how many can be used. It `takes` snapshots, or none."""
        branch, count = count * BLOCK_SIZE, last_snapshot(self.group, hashes, count, self._pool.cached_keys())
        start, end = count * BLOCK_SIZE, (prompt_length - _ANSWER_OPENING) // BLOCK_SIZE * BLOCK_SIZE
        stops = {end, *range(start + self._spacing, end - self._spacing // 2, self._spacing)}
        if branch - start >= _LEAST_GAIN:
            stops.add(branch)
        source = (self.group, hashes[count - 1]) if count else None
        return count, HeldState(source, sorted(stop for stop in stops if takes and stop > start))

    def is_about_to_have(self, hashes: Sequence[bytes], count: int) -> bool:
        """Whether this step takes a snapshot that would let a prompt start well after its first `count` blocks."""
        later = hashes[count + _LEAST_GAIN // BLOCK_SIZE - 1 :] if self._due else ()
        return any((self.group, digest) in self._due for digest in later)

    def admit(self, slot: int, state: HeldState, start: int, spare: int) -> Entries:
        """It may take `spare` of the available blocks. With too few for a copy, it takes the snapshot itself."""
        pool, source = self._pool, self._pool.match([state.source] if state.source else [])
        if state.source and pool.count_idle(source) + self._blocks > spare:
            state.blocks = resumed = pool.withdraw(state.source)
        else:
            pool.share(source)
            self._read += source
            state.blocks = [pool.allocate() for _ in range(self._blocks)]
            resumed = pool.blocks_of(state.source) if state.source else state.blocks
        self._admitted.append(slot)
        return [(RESUMED_AT, [start, 0]), (BLOCK_LISTS, resumed + state.blocks)]

    def want_snapshot(self, slot: int, state: HeldState, position: int, digest: bytes, is_checkpoint: bool) -> None:
        if (key := (self.group, digest)) not in self._pool.cached_keys():
            self._due.setdefault(key, (slot, state, position, is_checkpoint))

    def drop_checkpoint(self, state: HeldState) -> None:
        if state.checkpoint:
            self._pool.release(self._pool.withdraw(state.checkpoint))

    def end_step(self) -> dict[int, Entries]:
        """Give the step's snapshots what room its sequences have left. Return the entries for each slot."""
        pool, taken = self._pool, {}
        entries = {slot: [(SNAPSHOT_AT, [0])] for slot in self._admitted}
        for key, (slot, state, position, is_checkpoint) in self._due.items():
            blocks = pool.withdraw(state.checkpoint) if is_checkpoint and state.checkpoint else []
            if not blocks and pool.available < self._blocks:
                continue
            taken[key] = blocks = blocks or [pool.allocate() for _ in range(self._blocks)]
            entries[slot] = [(SNAPSHOT_AT, [position])]
            if blocks is not state.snapshot_blocks:
                entries[slot].append((BLOCK_LISTS + 2 * self._blocks, blocks))
            state.snapshot_blocks, state.checkpoint = blocks, key if is_checkpoint else None
        pool.release(self._read)
        for key, blocks in taken.items():
            pool.publish_bundle(blocks, key)
        self._admitted, self._read, self._due = [], [], {}
        return entries
