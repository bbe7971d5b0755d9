"""Decides where each sequence's keys and values live. The scheduler decides which tokens run.

It answers three questions: how much of this prefix is cached, is there room for more tokens, and what can be freed.
Steps run in order on every device, so a block may get a new owner while a step that reads it is still in flight.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ...common.requests.block_hashes import extend_hashes
from ...common.units import ceil_div
from ...protocol.image_pb2 import ImagePlace
from .block_pool import BlockPool
from .groups import CacheGroups
from .spec import BLOCK_SIZE


@dataclass(slots=True)
class BlockTable:
    """A running sequence's blocks."""

    blocks: list[list[int]]  # For each group, a block for every 16 positions.
    firsts: list[int]  # For each group, the first entry that the sequence holds. Those before it have left the window.
    published: int = 0  # How many entries have been offered to the prefix cache.

    def held(self, group: int) -> list[int]:
        return self.blocks[group][self.firsts[group] :]


class Owner(Protocol):
    """A sequence, as the cache sees it."""

    slot: int
    tokens: list[int]
    cache_salt: bytes
    images: list[ImagePlace]
    computed: int
    block_hashes: list[bytes]
    table: BlockTable

    @property
    def reusable(self) -> int:
        """How many of its first tokens may come from the cache."""
        ...


class NewBlocks(NamedTuple):
    """Entries that the device must write to a slot's block table before the next step."""

    slot: int
    start: int
    values: list[int]
    group: int = 0


class CacheManager:
    def __init__(self, blocks: int, groups: CacheGroups | None = None, prefix_caching: bool = True) -> None:
        self.pool, self.groups = BlockPool(blocks), groups or CacheGroups()
        self._prefix_caching = prefix_caching
        self._windowed = [(group, window) for group, window in enumerate(self.groups.windows) if window]

    def cached_length(self, sequence: Owner) -> int:
        """The position that a waiting sequence would start from now."""
        return self._match(sequence).published * BLOCK_SIZE

    def can_admit(self, sequence: Owner) -> bool:
        return self._fits(sequence, self._match(sequence))

    def admit(self, sequence: Owner, slot: int) -> list[NewBlocks] | None:
        """Give it its cached prefix and room for its other tokens. None means that there is too little room."""
        if not self._fits(sequence, table := self._match(sequence)):
            return None
        for group in range(len(table.blocks)):
            self.pool.share(table.held(group))
        for blocks, end in zip(table.blocks, self._reserved_ends(sequence, table), strict=True):
            blocks += [self.pool.allocate() for _ in range(end - len(blocks))]
        sequence.table, sequence.computed = table, table.published * BLOCK_SIZE
        return [NewBlocks(slot, first, table.held(group), group) for group, first in enumerate(table.firsts)]

    def reach(self, sequence: Owner, spared: int = 0) -> int:
        """The length that it can grow to on free blocks, if `spared` other sequences are each left room to decode."""
        self._slide(sequence)
        spare = max(self.pool.available // len(sequence.table.blocks) - spared, 0)
        return (min(map(len, sequence.table.blocks)) + spare) * BLOCK_SIZE

    def longest_chunk(self, sequence: Owner, spared: int) -> int:
        """How many tokens to prefill at most. Only a windowed group lacks blocks for the rest of a prompt."""
        return max(self.reach(sequence, spared) - sequence.computed, self.groups.least_chunk)

    def grow(self, sequence: Owner, length: int) -> list[NewBlocks] | None:
        """Make room for `length` tokens. None means that there is too little, and that nothing was taken."""
        self._slide(sequence)
        end, missing, entries = ceil_div(length, BLOCK_SIZE), 0, []
        for blocks in sequence.table.blocks:
            missing += max(end - len(blocks), 0)
        if missing > self.pool.available:
            return None
        for group, blocks in enumerate(sequence.table.blocks):
            if (start := len(blocks)) < end:
                while len(blocks) < end:
                    blocks.append(self.pool.allocate())
                entries.append(NewBlocks(sequence.slot, start, blocks[start:], group))
        return entries

    def publish(self, sequence: Owner, length: int) -> None:
        """Offer the full blocks within `length` to the prefix cache.

        Each layer writes all of a step's keys before it reads any, so the step that computes them may share them.
        """
        table, end = sequence.table, min(length, len(sequence.tokens)) // BLOCK_SIZE
        if not self._prefix_caching or end <= table.published:
            return
        hashes = _hashes(sequence, end)
        for group, blocks in enumerate(table.blocks):
            for index in range(table.published, end):
                self.pool.publish(blocks[index], (group, hashes[index]))
        table.published = end

    def release(self, sequence: Owner) -> None:
        """Its full blocks stay in the prefix cache until their room is needed."""
        self.publish(sequence, sequence.computed)
        for group in reversed(range(len(self.groups))):  # So that the windowed groups' blocks are evicted first.
            self.pool.release(sequence.table.held(group))
        sequence.table, sequence.computed = BlockTable([], []), 0

    def cached_hashes(self) -> Iterator[bytes]:
        """What routers are told is cached. The first group stands for all."""
        return (digest for group, digest in self.pool.cached_keys() if group == 0)

    def take_changes(self) -> dict[bytes, bool]:
        """The hashes that have entered `cached_hashes` (True) or left it (False) since the last call."""
        return {digest: is_cached for (group, digest), is_cached in self.pool.take_changes().items() if group == 0}

    def check_integrity(self, running: Iterable[Owner]) -> None:
        self.pool.check_integrity(each.table.held(group) for each in running for group in range(len(self.groups)))

    def _match(self, sequence: Owner) -> BlockTable:
        """The blocks of the longest prefix that every group has. They stay valid until the pool next allocates."""
        count = sequence.reusable // BLOCK_SIZE if self._prefix_caching else 0
        hashes, windows = _hashes(sequence, count), self.groups.windows
        for group in range(windows.count(0)):
            count = len(self.pool.match((group, digest) for digest in hashes[:count]))
        while (gap := self._last_gap(hashes, count)) is not None:
            count = gap
        table = BlockTable([], [_first_needed(count * BLOCK_SIZE, window) for window in windows], count)
        for group, first in enumerate(table.firsts):
            table.blocks.append([0] * first + self.pool.match((group, digest) for digest in hashes[first:count]))
        return table

    def _last_gap(self, hashes: Sequence[bytes], count: int) -> int | None:
        """An entry that a windowed group lacks, and needs to go on after `count` blocks. A hit must end before it."""
        for group, window in self._windowed:
            for index in reversed(range(_first_needed(count * BLOCK_SIZE, window), count)):
                if (group, hashes[index]) not in self.pool.cached_keys():
                    return index
        return None

    def _reserved_ends(self, sequence: Owner, table: BlockTable) -> list[int]:
        """A full group gets blocks for all the tokens at once, and a windowed group for its window and one chunk.

        With less, a prompt would be admitted that runs out of blocks halfway, and is preempted again and again.
        """
        length, cached = len(sequence.tokens), table.published * BLOCK_SIZE
        ends = (max(cached, window) + self.groups.least_chunk if window else length for window in self.groups.windows)
        return [ceil_div(min(end, length), BLOCK_SIZE) for end in ends]

    def _fits(self, sequence: Owner, table: BlockTable) -> bool:
        fresh = sum(end - table.published for end in self._reserved_ends(sequence, table))
        revived = sum(self.pool.count_idle(table.held(group)) for group in range(len(table.blocks)))
        return fresh + revived <= self.pool.available

    def _slide(self, sequence: Owner) -> None:
        """Free the blocks that no later query can see."""
        table = sequence.table
        for group, window in self._windowed:
            # A rejected draft or a dropped sample rolls the sequence back, as far as its last known token.
            first = _first_needed(min(sequence.computed, len(sequence.tokens) - 1), window)
            if first > table.firsts[group]:
                self.publish(sequence, first * BLOCK_SIZE)
                self.pool.release(table.blocks[group][table.firsts[group] : first])
                table.firsts[group] = first


def _first_needed(position: int, window: int) -> int:
    """The first entry of a block table that is kept for the queries from `position` on."""
    return max(position - window, 0) // BLOCK_SIZE if window else 0


def _hashes(sequence: Owner, count: int) -> list[bytes]:
    """At least `count` of them."""
    extend_hashes(sequence.block_hashes, sequence.tokens, count, BLOCK_SIZE, sequence.cache_salt, sequence.images)
    return sequence.block_hashes
