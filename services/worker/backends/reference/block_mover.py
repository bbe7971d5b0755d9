"""Copies blocks to and from a KV cache on torch's tensors.

A block's layers lie apart there, and small copies to the host are slow. So the step's own stream only gathers blocks
into a staging buffer, or scatters them from one, and a second stream copies each whole while the steps run.
"""

import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..block_copies import BYTES_PER_STEP, BlockMover, Moves, Rows, Wait
from .device import Device, Event

_BUFFERS = 2  # For each direction. Together they hold what a step moves.


@dataclass
class _Buffer:
    rows: Tensor
    last_use: Event | None = None


class TorchBlockMover(BlockMover):
    def __init__(self, device: Device, stripes: list[Tensor], buffer_bytes: int = BYTES_PER_STEP // _BUFFERS) -> None:
        """Each stripe is [blocks, cuts, bytes]. A row has a block's part of each, in order."""
        self._device, self._stripes = device, stripes
        self._starts = list(itertools.accumulate((each[0].numel() for each in stripes), initial=0))
        self.row_bytes = self._starts[-1]
        self._buffer_rows = min(max(buffer_bytes // max(self.row_bytes, 1), 1), len(stripes[0]) if stripes else 1)
        self._outward, self._inward = deque[_Buffer](), deque[_Buffer]()  # They are made when they are first needed.
        self._in_use: deque[tuple[Event, Moves]] = deque()  # Rows must not be freed while they are being copied.

    def new_rows(self, count: int) -> Rows:
        return self._device.new_host_bytes(count * self.row_bytes).reshape(count, self.row_bytes)

    def move(self, outward: Moves, inward: Moves) -> Wait:
        while self._in_use and self._in_use[0][0].query():
            self._in_use.popleft()
        if not self.row_bytes:
            return lambda: None
        # The first uploads go ahead of the downloads, which wait for the step before this one.
        pieces, downloaded = self._pieces(inward), None
        uploads = deque(map(self._upload, itertools.islice(pieces, _BUFFERS)))
        for piece in self._pieces(outward):
            downloaded = self._download(piece)
        while uploads:
            self._scatter(*uploads.popleft())
            uploads.extend(map(self._upload, itertools.islice(pieces, 1)))
        return downloaded.synchronize if downloaded else lambda: None

    def _pieces(self, moves: Moves) -> Iterator[Moves]:
        return (moves[first : first + self._buffer_rows] for first in range(0, len(moves), self._buffer_rows))

    def _upload(self, piece: Moves) -> tuple[Moves, _Buffer, Event]:
        buffer = self._next(self._inward)
        pairs = [(buffer.rows[index], torch.from_numpy(row)) for index, (_, row) in enumerate(piece)]
        self._in_use.append((done := self._device.copy_beside(pairs, after=buffer.last_use), piece))
        return piece, buffer, done

    def _scatter(self, piece: Moves, buffer: _Buffer, uploaded: Event) -> None:
        self._device.wait_for(uploaded)
        blocks = self._indices(piece)
        for stripe, staged in self._beside_stripes(buffer, len(piece)):
            stripe[blocks] = staged
        buffer.last_use = self._device.mark()

    def _download(self, piece: Moves) -> Event:
        buffer, blocks = self._next(self._outward), self._indices(piece)
        if buffer.last_use:
            self._device.wait_for(buffer.last_use)
        for stripe, staged in self._beside_stripes(buffer, len(piece)):
            staged.copy_(stripe[blocks])
        pairs = [(torch.from_numpy(row), buffer.rows[index]) for index, (_, row) in enumerate(piece)]
        buffer.last_use = self._device.copy_beside(pairs, after=self._device.mark())
        self._in_use.append((buffer.last_use, piece))
        return buffer.last_use

    def _next(self, buffers: deque[_Buffer]) -> _Buffer:
        if len(buffers) < _BUFFERS:
            rows = torch.empty((self._buffer_rows, self.row_bytes), dtype=torch.uint8, device=self._device.place)
            buffers.appendleft(_Buffer(rows, self._device.mark()))  # A launched step may still use that memory.
        buffers.rotate(-1)
        return buffers[-1]

    def _indices(self, piece: Moves) -> Tensor:
        return self._device.upload(np.array([block for block, _ in piece], np.int32))

    def _beside_stripes(self, buffer: _Buffer, count: int) -> Iterator[tuple[Tensor, Tensor]]:
        """As 8-byte words, which torch moves faster."""
        for stripe, (start, stop) in zip(self._stripes, itertools.pairwise(self._starts), strict=True):
            staged = buffer.rows[:count, start:stop].unflatten(1, stripe.shape[1:])
            yield stripe.view(torch.int64), staged.view(torch.int64)
