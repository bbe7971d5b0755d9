"""Copies blocks to and from the CPU's KV cache. That takes a core, so it is done before the step and not beside it."""

import ctypes

import numpy as np

from ..block_copies import BlockMover, Moves, Rows, Wait


class CpuBlockMover(BlockMover):
    def __init__(self, address: int, row_bytes: int) -> None:
        self._address, self.row_bytes = address, row_bytes

    def new_rows(self, count: int) -> Rows:
        return np.empty((count, self.row_bytes), np.uint8)

    def move(self, outward: Moves, inward: Moves) -> Wait:
        size = self.row_bytes
        for block, row in outward:
            ctypes.memmove(row.ctypes.data, self._address + block * size, size)
        for block, row in inward:
            ctypes.memmove(self._address + block * size, row.ctypes.data, size)
        return lambda: None
