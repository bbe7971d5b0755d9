"""Decides which adapters are on the device. The others wait in host memory, and are paged in when they are needed.

Steps run in order on every device, so a slot may be overwritten as soon as its last user has left.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

U = TypeVar("U", bound=Hashable)

# What is written beside one step, so that paging holds up no other sequence for long.
_BYTES_PER_STEP, _PIECES_PER_STEP = 4 << 20, 128
_TIMES_MORE_WHEN_IDLE = 16


class Piece(NamedTuple):
    """Some rows of one of an adapter's arrays. `adapters/` makes them and reads them."""

    kind: int
    module: str
    first_row: int
    width: int
    values: bytes


class AdapterWrite(NamedTuple):
    slot: int
    piece: Piece


@dataclass(frozen=True, eq=False)
class Adapter:
    digest: str
    pieces: Sequence[Piece]


@dataclass
class _Slot(Generic[U]):
    adapter: Adapter | None = None
    written: int = 0  # How many of its pieces.
    users: dict[U, None] = field(default_factory=dict)  # An ordered set.
    left_at: int = 0  # Orders the slots by when a user last left them.


class AdapterSlots(Generic[U]):
    def __init__(self, count: int) -> None:
        self._slots = [_Slot[U]() for _ in range(count)]
        self._by_digest: dict[str, int] = {}
        self._filling: list[int] = []
        self._departures = 0

    def __len__(self) -> int:
        return len(self._slots)

    def find(self, adapter: Adapter) -> int | None:
        """Its slot, which may not be filled yet."""
        return self._by_digest.get(adapter.digest)

    def claim(self, adapter: Adapter, user: U) -> int | None:
        """Keep the adapter on the device until `release`. None means that others are using every slot."""
        if (index := self.find(adapter)) is None:
            if not (unused := [(slot.left_at, at) for at, slot in enumerate(self._slots) if not slot.users]):
                return None
            self._assign(index := min(unused)[1], adapter)
        self._slots[index].users[user] = None
        return index

    def release(self, index: int, user: U) -> None:
        del self._slots[index].users[user]
        self._slots[index].left_at = self._departures = self._departures + 1

    def users(self, index: int) -> list[U]:
        return list(self._slots[index].users)

    def is_filled(self, index: int) -> bool:
        """Whether `take_writes` has given all of it."""
        return index not in self._filling

    def resident(self) -> list[str]:
        return list(self._by_digest)

    def take_writes(self, is_idle: bool) -> list[AdapterWrite]:
        """The next step must make them before it runs. With nothing else to do, it makes more."""
        times, size, writes = _TIMES_MORE_WHEN_IDLE if is_idle else 1, 0, list[AdapterWrite]()
        while self._filling and size < times * _BYTES_PER_STEP and len(writes) < times * _PIECES_PER_STEP:
            slot = self._slots[index := self._filling[0]]
            assert slot.adapter
            writes.append(AdapterWrite(index, piece := slot.adapter.pieces[slot.written]))
            slot.written, size = slot.written + 1, size + len(piece.values)
            if slot.written == len(slot.adapter.pieces):
                del self._filling[0]
        return writes

    def _assign(self, index: int, adapter: Adapter) -> None:
        if old := self._slots[index].adapter:
            del self._by_digest[old.digest]
        self._slots[index], self._by_digest[adapter.digest] = _Slot(adapter), index
        self._filling = [*(each for each in self._filling if each != index), index]
