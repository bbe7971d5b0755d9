"""Sorts a model's layers into groups, each with its own block table, so that a windowed group can free blocks early.

All groups draw on one pool of equal blocks, and a block holds 16 tokens of every layer in one group. So the groups
should be about equally large. A model with 10 full and 50 windowed layers of one size gets 6 groups of 10 layers.
Recurrent layers come after the last group. They have no block table: a state takes a fixed number of the blocks.
"""

import bisect
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...common.units import ceil_div
from .spec import BLOCK_SIZE, STATE_UNIT, CacheSpec

_MOST_GROUPS = 16  # Each costs the scheduler some time, and a block table in every slot.
_MOST_PADDING = 1.15  # Unequal groups leave part of a block unused, which short sequences pay for and gain nothing by.
_WORTH_SPLITTING = 0.9  # The longest context must then take at most this share of what it takes in one group.


@dataclass(frozen=True)
class CacheGroups:
    windows: tuple[int, ...] = (0,)  # For each group, or 0 if it keeps every position. Those come first.
    of_layers: tuple[int, ...] = ()  # Each layer's group.
    least_chunk: int = 256  # A windowed group always has room to prefill this many tokens in one step.
    state_blocks: int = 0

    def __len__(self) -> int:
        return len(self.windows)

    def blocks_for(self, length: int) -> int:
        """The most blocks that a sequence of this length needs at once."""
        whole = ceil_div(length, BLOCK_SIZE)
        # A window may start and end in the middle of a block, which takes one more.
        spans = (ceil_div(window + self.least_chunk, BLOCK_SIZE) + 1 if window else whole for window in self.windows)
        return sum(min(span, whole) for span in spans) + self.state_blocks

    def blocks_of(self, group: int) -> int:
        """How many blocks are cached under one of its keys. The group after the last stands for snapshots."""
        return self.state_blocks if group == len(self) else 1

    def longest_context(self, blocks: int, limit: int) -> int:
        return bisect.bisect_right(range(1, limit + 1), blocks, key=self.blocks_for)

    def tokens_in(self, blocks: int, length: int) -> int:
        """How many tokens the pool holds when they belong to sequences of this length."""
        return blocks * ceil_div(length, BLOCK_SIZE) // self.blocks_for(length) * BLOCK_SIZE

    def assign(self, specs: Sequence[CacheSpec], first_layer: int = 0) -> list[CacheSpec]:
        """Give each of a pipeline stage's layers its group."""
        sized = [spec._replace(state_blocks=self.state_blocks) if spec.state_floats else spec for spec in specs]
        return [spec._replace(group=self.of_layers[layer]) for layer, spec in enumerate(sized, first_layer)]


def one_group(layers: int) -> CacheGroups:
    """Every layer keeps every position."""
    return CacheGroups((0,), (0,) * layers)


def with_states(specs: Sequence[CacheSpec], stages: Sequence[range], element_bytes: int) -> CacheGroups:
    """One group of attention layers, and a state in the fewest blocks that are no larger than that group's."""
    of_layers = tuple(int(bool(spec.state_floats)) for spec in specs)

    def largest(group: int, blocks: int) -> int:
        own = CacheGroups((0,), of_layers, state_blocks=blocks).assign(specs)
        return max(sum(own[i].block_bytes(element_bytes) for i in stage if own[i].group == group) for stage in stages)

    room, counts = largest(0, 1), range(1, ceil_div(max(spec.state_floats for spec in specs), STATE_UNIT))
    fewest = 1 + bisect.bisect_left(counts, True, key=lambda blocks: largest(1, blocks) <= room)
    return CacheGroups((0,), of_layers, state_blocks=fewest)


def group_layers(specs: Sequence[CacheSpec], stages: Sequence[range], length: int) -> CacheGroups:
    """The grouping in which a context of `length` takes the least memory. `stages` has each pipeline stage's layers."""
    windows = [spec.window if spec.window < length else 0 for spec in specs]
    plain = one_group(len(specs))
    if len(set(windows)) == 1:
        return CacheGroups((windows[0],), plain.of_layers)

    def cost(groups: CacheGroups) -> float:
        padding = max(_padding(groups, specs, stage) for stage in stages)
        share = padding * groups.blocks_for(length) / (len(groups) * plain.blocks_for(length))
        return round(share * padding, 2) if padding <= _MOST_PADDING else 1

    best = min(_candidates(specs, windows), key=lambda groups: (cost(groups), len(groups)), default=plain)
    return best if best is not plain and cost(best) <= _WORTH_SPLITTING else plain


def _candidates(specs: Sequence[CacheSpec], windows: Sequence[int]) -> Iterator[CacheGroups]:
    """One for each size of block that divides the layers of some window evenly."""
    totals: Counter[int] = Counter()
    for spec, window in zip(specs, windows, strict=True):
        totals[window] += spec.block_bytes()
    layers = Counter(windows)
    for size in sorted({ceil_div(total, count) for total in totals.values() for count in range(1, _MOST_GROUPS)}):
        counts = {window: min(ceil_div(totals[window], size), layers[window]) for window in sorted(totals)}
        if sum(counts.values()) <= _MOST_GROUPS:
            yield _deal(windows, counts)


def _deal(windows: Sequence[int], counts: dict[int, int]) -> CacheGroups:
    """A window's layers go to its groups in turn, so that every pipeline stage has a similar share of each group."""
    group_windows = tuple(window for window, count in counts.items() for _ in range(count))
    dealt: Counter[int] = Counter()
    of_layers = []
    for window in windows:
        of_layers.append(group_windows.index(window) + dealt[window] % counts[window])
        dealt[window] += 1
    return CacheGroups(group_windows, tuple(of_layers))


def _padding(groups: CacheGroups, specs: Sequence[CacheSpec], stage: range) -> float:
    """How much more room a token takes on this stage than its layers need."""
    own = groups.assign(specs[stage.start : stage.stop], stage.start)
    sizes = [sum(spec.block_bytes() for spec in own if spec.group == group) for group in range(len(groups))]
    return len(groups) * max(sizes) / sum(sizes)
