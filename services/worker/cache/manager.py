"""Decides where each sequence's keys, values and state live. The scheduler decides which tokens run.

It answers three questions: how much of this prefix is cached, is there room for more tokens, and what can be freed.
Steps run in order on every device, so a block may get a new owner while a step that reads it is still in flight.
"""

import itertools
from collections.abc import Collection, Container, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ...common.requests.block_hashes import extend_hashes, snapshot_name
from ...common.units import ceil_div
from ...protocol.image_pb2 import ImagePlace
from .block_pool import BlockPool, Key
from .copies import Copies, Parcel
from .exchange import Exchange
from .groups import CacheGroups
from .hits import attention_hit, first_needed, keys_of_hit, longest_hit
from .host_tier import HostTier, Progress
from .spec import BLOCK_SIZE
from .states import COMMIT_AT, Entries, HeldState, RecurrentStates


@dataclass(slots=True)
class BlockTable:
    """A running sequence's blocks."""

    blocks: list[list[int]]  # For each group, a block for every 16 positions.
    firsts: list[int]  # For each group, the first entry that the sequence holds. Those before it have left the window.
    published: int = 0  # How many entries have been offered to the prefix cache.
    state: HeldState | None = None  # If the model has recurrent layers.
    restoring: Progress = field(default_factory=Progress)  # While it waits, and so has no blocks yet.

    def held(self, group: int) -> list[int]:
        return self.blocks[group][self.firsts[group] :]


class Owner(Protocol):
    """A sequence, as the cache sees it."""

    slot: int
    tokens: list[int]
    prompt_length: int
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
    group: int = 0  # The one after the last is the slot's state table.


class _InEither(Container[Key]):
    def __init__(self, first: BlockPool, second: BlockPool) -> None:
        self._first, self._second = first.cached_keys(), second.cached_keys()

    def __contains__(self, key: object) -> bool:
        return key in self._first or key in self._second


class CacheManager:
    def __init__(
        self,
        blocks: int,
        groups: CacheGroups | None = None,
        prefix_caching: bool = True,
        host_blocks: int = 0,
        copies_per_step: int = 1,
    ) -> None:
        self.pool, self.groups = BlockPool(blocks), groups or CacheGroups()
        self._prefix_caching = prefix_caching
        self._windowed = [(group, window) for group, window in enumerate(self.groups.windows) if window]
        self._states = RecurrentStates(self.pool, self.groups.state_blocks, len(self.groups))
        self.tier = HostTier(self.pool, host_blocks, copies_per_step) if host_blocks else None
        self.host_pool = self.tier.pool if self.tier else BlockPool(0)
        self.exchange = Exchange(self.pool, self.host_pool, self.groups)
        # On the device or in the host tier. Any thread may look a key up.
        self.keys = _InEither(self.pool, self.host_pool) if self.tier else self.pool.cached_keys()
        self._lent: list[Parcel] = []

    def cached_length(self, sequence: Owner) -> int:
        """The position that a waiting sequence would start from now."""
        return longest_hit(self.groups, self.reusable_hashes(sequence), self.keys) * BLOCK_SIZE

    def can_admit(self, sequence: Owner) -> bool:
        return self._to_restore(sequence) is not None if self.tier else self._fits(sequence, self._match(sequence))

    def restore(self, sequence: Owner, is_idle: bool) -> bool | None:
        """With a host tier, call it before `admit`. False: it needs more steps. None: there is too little room."""
        assert self.tier
        needs = self._to_restore(sequence)
        return needs and self.tier.restore(*needs, sequence.table.restoring, is_idle)

    def refresh(self, hashes: list[bytes]) -> None:
        """Make what the device has of this prefix the last to be evicted."""
        count = attention_hit(self.groups, hashes, self.pool.cached_keys())
        self.pool.release(self.pool.hold(keys_of_hit(self.groups, hashes, count)))

    def admit(self, sequence: Owner, slot: int) -> list[NewBlocks] | None:
        """Give it its cached prefix and room for its other tokens.

        None means that there is too little room, or that it had better wait for a snapshot that this step takes.
        """
        if not self._fits(sequence, table := self._match(sequence)):
            return None
        if table.state and self._states.is_about_to_have(self.reusable_hashes(sequence), table.published):
            return None
        for group in range(len(table.blocks)):
            self.pool.share(table.held(group))
        sequence.table, sequence.computed, entries = table, table.published * BLOCK_SIZE, []
        if table.state:
            spare = self.pool.available - self._fresh(sequence, table)
            entries = self._for_state(slot, self._states.admit(slot, table.state, sequence.computed, spare))
        for blocks, end in zip(table.blocks, self._reserved_ends(sequence, table), strict=True):
            blocks += [self.pool.allocate() for _ in range(end - len(blocks))]
        return [
            *(NewBlocks(slot, first, table.held(group), group) for group, first in enumerate(table.firsts)),
            *entries,
        ]

    def reach(self, sequence: Owner, spared: int = 0) -> int:
        """The length that it can grow to on free blocks, if `spared` other sequences are each left room to decode."""
        self._slide(sequence)
        spare = max(self.pool.available // len(sequence.table.blocks) - spared, 0)
        return (min(map(len, sequence.table.blocks)) + spare) * BLOCK_SIZE

    def longest_chunk(self, sequence: Owner, spared: int) -> int:
        """How many tokens to prefill at most. Only a windowed group lacks blocks for the rest of a prompt."""
        most = max(self.reach(sequence, spared) - sequence.computed, self.groups.least_chunk)
        stops = sequence.table.state.stops if sequence.table.state else []
        return min(most, stops[1] - sequence.computed) if len(stops) > 1 else most  # A chunk takes one snapshot.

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

    def advance_state(self, sequence: Owner, end: int, has_draft: bool = False) -> list[NewBlocks]:
        """This step feeds it from `computed` up to `end`. Its state stays there, whatever draft follows."""
        state, last = sequence.table.state, (end - 1) // BLOCK_SIZE * BLOCK_SIZE
        assert state
        is_stop = bool(state.stops) and state.stops[0] < end
        is_in_answer = max(sequence.computed, sequence.prompt_length) <= last <= len(sequence.tokens)
        if self._prefix_caching and (is_stop or is_in_answer):
            blocks = (position := state.stops.pop(0) if is_stop else last) // BLOCK_SIZE
            self._states.want_snapshot(
                sequence.slot, state, position, _hashes(sequence, blocks)[blocks - 1], not is_stop
            )
        return self._for_state(sequence.slot, [(COMMIT_AT, [end])] * has_draft)

    def begin_step(self) -> None:
        if self.exchange.has_orders:
            self._lent = self.exchange.take_lent()

    def end_step(self) -> tuple[list[NewBlocks], Copies | None]:
        """Call it once a step has all its sequences. The step must be launched if there are copies."""
        # Before the snapshots, which are idle at once and not yet written, so nothing may evict them in this step.
        received = self.exchange.take_received() if self.exchange.has_orders else []
        snapshots = self._states.end_step() if self.groups.state_blocks else {}
        entries = [each for slot, own in snapshots.items() for each in self._for_state(slot, own)]
        if not (self.tier or self._lent or received):
            return entries, None
        self.exchange.end_step()
        saves, loads = self.tier.end_step() if self.tier else ({}, {})
        copies, self._lent = Copies(self._lent, saves, loads, received), []
        return entries, copies or None

    def distrust_state(self, sequence: Owner) -> None:
        """Its last step went wrong, so a snapshot from that step may have too."""
        if sequence.table.state:
            self._states.drop_checkpoint(sequence.table.state)

    def release(self, sequence: Owner) -> None:
        """Its full blocks stay in the prefix cache until their room is needed."""
        self.publish(sequence, sequence.computed)
        for group in reversed(range(len(self.groups))):  # So that the windowed groups' blocks are evicted first.
            self.pool.release(sequence.table.held(group))
        self.pool.release(sequence.table.state.blocks if sequence.table.state else [])
        sequence.table, sequence.computed = BlockTable([], []), 0

    def cached_hashes(self) -> Iterator[bytes]:
        """What routers are told is cached: the snapshots, and the first group's blocks, which stand for all."""
        keys = itertools.chain(self.pool.cached_keys(), self.host_pool.cached_keys())
        return filter(None, map(self._name_for_routers, keys))

    def take_changes(self) -> dict[bytes, bool]:
        """The hashes that have entered `cached_hashes` (True) or left it (False) since the last call."""
        changes = self.pool.take_changes()
        if self.tier:
            on_host = self.host_pool.take_changes()
            moved = {key for key, is_cached in on_host.items() if changes.get(key) is (not is_cached)}
            changes = {key: key in self.keys for key in changes | on_host if key not in moved}
        return {name: is_cached for key, is_cached in changes.items() if (name := self._name_for_routers(key))}

    def reusable_hashes(self, sequence: Owner) -> list[bytes]:
        count = sequence.reusable // BLOCK_SIZE if self._prefix_caching else 0
        return _hashes(sequence, count)[:count]

    def check_integrity(self, running: Collection[Owner]) -> None:
        states = [each.table.state.blocks for each in running if each.table.state]
        self.pool.check_integrity([*states, *(each.table.held(g) for each in running for g in range(len(self.groups)))])
        self.host_pool.check_integrity([])

    def _name_for_routers(self, key: Key) -> bytes:
        group, digest = key
        return digest if group == 0 else snapshot_name(digest) if group == self._states.group else b""

    def _for_state(self, slot: int, entries: Entries) -> list[NewBlocks]:
        return [NewBlocks(slot, column, words, self._states.group) for column, words in entries]

    def _to_restore(self, sequence: Owner) -> tuple[list[Key], int] | None:
        """The keys of its prefix in either tier, and how many more blocks it needs. None if all that would not fit."""
        hashes, groups = self.reusable_hashes(sequence), self.groups
        keys = keys_of_hit(groups, hashes, count := longest_hit(groups, hashes, self.keys))
        fresh, of_attention = self._fresh(sequence, BlockTable([], [], count)), [k for k in keys if k[0] < len(groups)]
        needed = len(of_attention) - self.pool.count_in_use(of_attention) + fresh + groups.state_blocks
        return (keys, fresh) if needed <= self.pool.available else None

    def _match(self, sequence: Owner) -> BlockTable:
        """The blocks of the longest prefix that every group has. They stay valid until the pool next allocates."""
        hashes, windows = self.reusable_hashes(sequence), self.groups.windows
        count, state = attention_hit(self.groups, hashes, self.pool.cached_keys()), None
        if self.groups.state_blocks:
            count, state = self._states.match(hashes, count, sequence.prompt_length, self._prefix_caching)
        table = BlockTable([], [first_needed(count * BLOCK_SIZE, window) for window in windows], count, state)
        for group, first in enumerate(table.firsts):
            table.blocks.append([0] * first + self.pool.match((group, digest) for digest in hashes[first:count]))
        return table

    def _reserved_ends(self, sequence: Owner, table: BlockTable) -> list[int]:
        """A full group gets blocks for all the tokens at once, and a windowed group for its window and one chunk.

        With less, a prompt would be admitted that runs out of blocks halfway, and is preempted again and again.
        """
        length, cached = len(sequence.tokens), table.published * BLOCK_SIZE
        ends = (max(cached, window) + self.groups.least_chunk if window else length for window in self.groups.windows)
        return [ceil_div(min(end, length), BLOCK_SIZE) for end in ends]

    def _fresh(self, sequence: Owner, table: BlockTable) -> int:
        return sum(end - table.published for end in self._reserved_ends(sequence, table))

    def _fits(self, sequence: Owner, table: BlockTable) -> bool:
        revived = sum(self.pool.count_idle(table.held(group)) for group in range(len(table.blocks)))
        return self._fresh(sequence, table) + revived + self.groups.state_blocks <= self.pool.available

    def _slide(self, sequence: Owner) -> None:
        """Free the blocks that no later query can see."""
        table = sequence.table
        for group, window in self._windowed:
            # A rejected draft or a dropped sample rolls the sequence back, as far as its last known token.
            first = first_needed(min(sequence.computed, len(sequence.tokens) - 1), window)
            if first > table.firsts[group]:
                self.publish(sequence, first * BLOCK_SIZE)
                self.pool.release(table.blocks[group][table.firsts[group] : first])
                table.firsts[group] = first


def _hashes(sequence: Owner, count: int) -> list[bytes]:
    """At least `count` of them."""
    extend_hashes(sequence.block_hashes, sequence.tokens, count, BLOCK_SIZE, sequence.cache_salt, sequence.images)
    return sequence.block_hashes
