"""Who owns which block of the KV cache, and which blocks hold a prefix worth keeping."""

from collections import OrderedDict
from collections.abc import Iterable

BLOCK_SIZE = 16


class BlockPool:
    """Every block is in use by one or more sequences, or idle in the prefix cache, or empty.

    Empty blocks are reused last-in, first-out, and untouched ones in order, so memory is touched only as the cache
    fills. A cached block is evicted only when no empty one is left.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._users = [0] * size
        self._empty = list(reversed(range(size)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._by_hash: dict[bytes, int] = {}
        self._hash_of: dict[int, bytes] = {}
        self._changes: dict[bytes, bool] = {}  # Whether each is in the cache now, where that is news.

    @property
    def available(self) -> int:
        return len(self._empty) + len(self._idle)

    def allocate(self) -> int:
        """Take a block for writing. `available` must be above zero."""
        if self._empty:
            block = self._empty.pop()
        else:
            block, _ = self._idle.popitem(last=False)
            digest = self._hash_of.pop(block)
            del self._by_hash[digest]
            self._note(digest, cached=False)
        self._users[block] = 1
        return block

    def match(self, hashes: Iterable[bytes]) -> list[int]:
        """The cached blocks of the longest prefix. Changes nothing, and holds until the next `allocate`."""
        blocks = []
        for digest in hashes:
            if (block := self._by_hash.get(digest)) is None:
                break
            blocks.append(block)
        return blocks

    def count_idle(self, blocks: Iterable[int]) -> int:
        """By how much `available` would fall if these were shared."""
        return sum(block in self._idle for block in blocks)

    def share(self, blocks: Iterable[int]) -> None:
        """Take cached blocks for reading."""
        for block in blocks:
            self._idle.pop(block, None)
            self._users[block] += 1

    def publish(self, block: int, digest: bytes) -> None:
        """Offer a full block, which is never written again. If the cache has its twin, this one stays private."""
        if digest not in self._by_hash:
            self._by_hash[digest], self._hash_of[block] = block, digest
            self._note(digest, cached=True)

    def release(self, blocks: list[int]) -> None:
        """Give up a sequence's blocks. Its end is evicted before its start, which more prompts share."""
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block] == 0:
                if block in self._hash_of:
                    self._idle[block] = None
                else:
                    self._empty.append(block)

    def cached_hashes(self) -> Iterable[bytes]:
        return self._by_hash.keys()

    def take_changes(self) -> dict[bytes, bool]:
        """The hashes that have entered the cache (True) or left it (False) since the last call."""
        changes, self._changes = self._changes, {}
        return changes

    def _note(self, digest: bytes, cached: bool) -> None:
        if self._changes.pop(digest, None) is None:  # Coming and going cancel out, which bounds the record.
            self._changes[digest] = cached

    def check_integrity(self, owners: Iterable[list[int]]) -> None:
        """Assert that the books balance, given the block list of every live sequence."""
        users = [0] * self.size
        for blocks in owners:
            for block in blocks:
                users[block] += 1
        assert users == self._users
        assert sorted([*self._empty, *self._idle]) == [block for block, count in enumerate(users) if count == 0]
        assert self._by_hash == {digest: block for block, digest in self._hash_of.items()}
        assert all(block in self._hash_of for block in self._idle)
        assert not any(block in self._hash_of for block in self._empty)
        assert all(count <= 1 or block in self._hash_of for block, count in enumerate(users))
