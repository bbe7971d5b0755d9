"""How much of a prefix a set of cached keys covers. A prefix counts only as far as every group has what it needs."""

from collections.abc import Container, Sequence

from .block_pool import Key
from .groups import CacheGroups
from .spec import BLOCK_SIZE


def first_needed(position: int, window: int) -> int:
    """The first entry of a block table that is kept for the queries from `position` on."""
    return max(position - window, 0) // BLOCK_SIZE if window else 0


def full_hit(groups: CacheGroups, hashes: Sequence[bytes], cached: Container[Key]) -> int:
    """In blocks, as are the next two. This asks only the groups that keep every position."""
    count = len(hashes)
    for group in range(groups.windows.count(0)):
        count = next((index for index in range(count) if (group, hashes[index]) not in cached), count)
    return count


def attention_hit(groups: CacheGroups, hashes: Sequence[bytes], cached: Container[Key]) -> int:
    count = full_hit(groups, hashes, cached)
    while (gap := _last_gap(groups, hashes, count, cached)) is not None:
        count = gap
    return count


def longest_hit(groups: CacheGroups, hashes: Sequence[bytes], cached: Container[Key]) -> int:
    """With recurrent layers, it ends at a snapshot."""
    count = attention_hit(groups, hashes, cached)
    return last_snapshot(len(groups), hashes, count, cached) if groups.state_blocks else count


def last_snapshot(group: int, hashes: Sequence[bytes], count: int, cached: Container[Key]) -> int:
    """The most blocks, up to `count`, at whose end a snapshot is cached under that group."""
    while count and (group, hashes[count - 1]) not in cached:
        count -= 1
    return count


def keys_of_hit(groups: CacheGroups, hashes: Sequence[bytes], count: int) -> list[Key]:
    """What a sequence needs to go on after `count` blocks, in the order of their positions."""
    firsts = [(group, first_needed(count * BLOCK_SIZE, window)) for group, window in enumerate(groups.windows)]
    keys = [(group, hashes[index]) for index in range(count) for group, first in firsts if index >= first]
    return [*keys, (len(groups), hashes[count - 1])] if groups.state_blocks and count else keys


def _last_gap(groups: CacheGroups, hashes: Sequence[bytes], count: int, cached: Container[Key]) -> int | None:
    """An entry that a windowed group lacks, and needs to go on after `count` blocks. A hit must end before it."""
    for group, window in enumerate(groups.windows):
        for index in reversed(range(first_needed(count * BLOCK_SIZE, window), count)) if window else ():
            if (group, hashes[index]) not in cached:
                return index
    return None
