"""Who owns which block of the KV cache, and which blocks hold a prefix worth keeping."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, KeysView

Key = tuple[int, bytes]  # A group of layers, and the hash of a prefix.


class BlockPool:
    """Every block is in use by one or more sequences, or idle in the prefix cache, or empty.

    Empty blocks are reused last-in, first-out, and untouched ones in order, so memory is touched only as the cache
    fills. A cached block is evicted only when no empty one is left.

    A bundle is several blocks that are cached under one key, and evicted together. Its first block stands for it.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.on_eviction: Callable[[Key, list[int]], None] | None = None
        self._users: list[int] = []  # For each block that has been touched.
        self._empty: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._by_key: dict[Key, int] = {}
        self._key_of: dict[int, Key] = {}
        self._changes: dict[Key, bool] = {}  # Whether each is in the cache now, where that is news.
        self._bundles: dict[int, list[int]] = {}
        self._idle_in_bundles = 0  # Beside their first blocks.

    @property
    def available(self) -> int:
        return self.empty + len(self._idle) + self._idle_in_bundles

    @property
    def empty(self) -> int:
        """How many can be allocated without an eviction."""
        return self.size - len(self._users) + len(self._empty)

    def allocate(self) -> int:
        """Take a block for writing. `available` must be above zero."""
        if not self._empty and len(self._users) < self.size:
            self._users.append(1)
            return len(self._users) - 1
        if not self._empty:
            self.evict()
        self._users[block := self._empty.pop()] = 1
        return block

    def evict(self) -> int:
        """Empty the idle block or bundle that was used the longest ago. Return how many blocks that is."""
        block, _ = self._idle.popitem(last=False)
        key, blocks = self._key_of[block], self._uncache(block)
        if self.on_eviction:
            self.on_eviction(key, blocks)
        if len(blocks) > 1:
            self.release(blocks[1:])
        self._empty.append(block)
        return len(blocks)

    def adopt(self, key: Key, count: int) -> list[int]:
        """Take a bundle for a key that the cache lacks, and that a copy will fill. Release its first block later."""
        blocks = [self.allocate() for _ in range(count)]
        self._bundles[blocks[0]] = blocks
        self.publish(blocks[0], key)
        return blocks

    def hold(self, keys: Iterable[Key]) -> list[int]:
        """Share the blocks of whichever are cached."""
        self.share(blocks := [self._by_key[key] for key in keys if key in self._by_key])
        return blocks

    def blocks_of(self, key: Key) -> list[int]:
        """Empty if it is not cached."""
        return [] if (block := self._by_key.get(key)) is None else self._bundles.get(block, [block])

    def count_in_use(self, keys: Iterable[Key]) -> int:
        return sum(key in self._by_key and self._by_key[key] not in self._idle for key in keys)

    def match(self, keys: Iterable[Key]) -> list[int]:
        """The cached blocks of the longest prefix. Changes nothing, and holds until the next `allocate`."""
        blocks = []
        for key in keys:
            if (block := self._by_key.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def count_idle(self, blocks: Iterable[int]) -> int:
        """By how much `available` would fall if these were shared."""
        return sum(1 + self._others(block) for block in blocks if block in self._idle)

    def share(self, blocks: Iterable[int]) -> None:
        """Take cached blocks for reading."""
        for block in blocks:
            if block in self._idle:
                del self._idle[block]
                self._idle_in_bundles -= self._others(block)
            self._users[block] += 1

    def publish(self, block: int, key: Key) -> None:
        """Offer a full block, which is never written again. If the cache has an equal one, this one stays private."""
        if key not in self._by_key:
            self._by_key[key], self._key_of[block] = block, key
            self._note(key, cached=True)

    def publish_bundle(self, blocks: list[int], key: Key) -> None:
        """Offer them under a key that the cache lacks, and give them up."""
        self._bundles[blocks[0]] = blocks
        self.publish(blocks[0], key)
        self.release(blocks[:1])

    def withdraw(self, key: Key) -> list[int]:
        """Take a block or a bundle out of the cache, for writing. There is none unless it is idle."""
        if (block := self._by_key.get(key, -1)) not in self._idle:
            return []
        del self._idle[block]
        self._users[block] = 1
        return self._uncache(block)

    def release(self, blocks: list[int]) -> None:
        """Give up a sequence's blocks. Its end is evicted before its start, which more prompts share."""
        for block in reversed(blocks):
            self._users[block] -= 1
            if self._users[block] == 0:
                if block in self._key_of:
                    self._idle[block] = None
                    self._idle_in_bundles += self._others(block)
                else:
                    self._empty.append(block)

    def cached_keys(self) -> KeysView[Key]:
        return self._by_key.keys()

    def take_changes(self) -> dict[Key, bool]:
        """The keys that have entered the cache (True) or left it (False) since the last call."""
        changes, self._changes = self._changes, {}
        return changes

    def _uncache(self, block: int) -> list[int]:
        """Forget the key of a block that has just left the idle ones. Return it with the rest of its bundle."""
        del self._by_key[key := self._key_of.pop(block)]
        self._note(key, cached=False)
        blocks = self._bundles.pop(block, [block])
        self._idle_in_bundles -= len(blocks) - 1
        return blocks

    def _others(self, block: int) -> int:
        return len(self._bundles[block]) - 1 if block in self._bundles else 0

    def _note(self, key: Key, cached: bool) -> None:
        if self._changes.pop(key, None) is None:  # Coming and going cancel out, which bounds the record.
            self._changes[key] = cached

    def check_integrity(self, owners: Iterable[list[int]]) -> None:
        """Assert that every block is accounted for, given all the lists of blocks that are held."""
        users = [0] * len(self._users)
        for blocks in (*owners, *(bundle[1:] for bundle in self._bundles.values())):
            for block in blocks:
                users[block] += 1
        assert users == self._users
        assert self._idle_in_bundles == sum(map(self._others, self._idle))
        assert sorted([*self._empty, *self._idle]) == [block for block, count in enumerate(users) if count == 0]
        assert self._by_key == {key: block for block, key in self._key_of.items()}
        assert all(block in self._key_of for block in self._idle)
        assert not any(block in self._key_of for block in self._empty)
        assert all(count <= 1 or block in self._key_of for block, count in enumerate(users))
