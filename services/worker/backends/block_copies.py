"""Makes a step's copies on one rank: between its KV cache, its share of the host tier, and its parcels."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ..cache.copies import DROPPED, Copies, Parcel
from ..engine.step import Masks, Runner, Step, StepResult

Rows: TypeAlias = NDArray[np.uint8]  # In host memory. A row is one block, with all of this rank's layers.
Moves: TypeAlias = Sequence[tuple[int, Rows]]  # Each is a block on the device, and one row.
Wait: TypeAlias = Callable[[], object]

BYTES_PER_STEP = 64 << 20  # What a step moves in each direction for the sequences that wait.
_SLAB_BYTES = 64 << 20  # The host tier grows by so much. torch rounds pinned memory up to a power of two.
_SECONDS_TO_KEEP = 300  # A parcel that nobody has come for.


class BlockMover(Protocol):
    row_bytes: int

    def new_rows(self, count: int) -> Rows:
        """Pinned on a GPU. Any thread may call this."""
        ...

    def move(self, outward: Moves, inward: Moves) -> Wait:
        """In that order, after the steps launched so far and before any later one. No row may be in both.

        Any thread may call the result, which waits until the outward rows are whole.
        """
        ...


class _Kept(NamedTuple):
    rows: Rows
    wait: Wait
    since: float


class Parcels:
    """By ticket. Any thread may use it."""

    def __init__(self) -> None:
        self._kept: dict[bytes, _Kept] = {}
        self._changed = threading.Condition()

    def put(self, ticket: bytes, rows: Rows, wait: Wait = lambda: None) -> None:
        with self._changed:
            now = time.monotonic()
            self._kept = {name: each for name, each in self._kept.items() if now - each.since < _SECONDS_TO_KEEP}
            self._kept[ticket] = _Kept(rows, wait, now)
            self._changed.notify_all()

    def take(self, ticket: bytes, seconds: float = 0) -> Rows:
        """Raises KeyError if it does not come within that time."""
        with self._changed:
            self._changed.wait_for(lambda: ticket in self._kept, seconds)
            rows, wait, _ = self._kept.pop(ticket)
        wait()
        return rows


class RunnerWithCopies(Runner):
    """A step that only copies has the result `empty`."""

    def __init__(self, runner: Runner, mover: BlockMover, empty: StepResult) -> None:
        self._runner, self.mover, self._empty, self.depth = runner, mover, empty, runner.depth
        self.outgoing, self.incoming = Parcels(), Parcels()
        self._slabs: dict[int, Rows] = {}
        self._slab_rows = max(_SLAB_BYTES // max(mover.row_bytes, 1), 1)
        self._wait_for_saves: Wait = lambda: None

    @property
    def progress(self) -> int:
        return self._runner.progress

    def launch(self, step: Step, masks: Callable[[], Masks] | None = None) -> Callable[[], StepResult]:
        if step.copies:
            self._copy(step.copies)
        return self._runner.launch(step, masks) if step.slots or step.adapter_writes else lambda: self._empty

    def _copy(self, copies: Copies) -> None:
        for parcel in copies.lent:
            self._lend(parcel)
        saves, loads = (
            [(block, self._slot(slot)) for slot, block in sorted(own.items())] for own in (copies.saves, copies.loads)
        )
        for ticket, blocks in copies.received:
            rows = self.incoming.take(ticket)
            loads += [(block, row) for block, row in zip(blocks, rows, strict=True) if block != DROPPED]
        if saves or loads:
            wait = self.mover.move(saves, loads)
            self._wait_for_saves = wait if saves else self._wait_for_saves

    def _lend(self, parcel: Parcel) -> None:
        rows = self.mover.new_rows(len(parcel.blocks))
        moves = list(zip(parcel.blocks, rows, strict=True))
        for block, row in moves:
            if block < 0:
                self._wait_for_saves()
                row[:] = self._slot(~block)
        self.outgoing.put(parcel.ticket, rows, self.mover.move([each for each in moves if each[0] >= 0], ()))

    def _slot(self, slot: int) -> Rows:
        slab, index = divmod(slot, self._slab_rows)
        if slab not in self._slabs:
            self._slabs[slab] = self.mover.new_rows(self._slab_rows)
        row: Rows = self._slabs[slab][index]
        return row
