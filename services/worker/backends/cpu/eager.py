"""Runs each op as soon as it is recorded, on threads of its own."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..eager import EagerRunner
from ..ops import Ops
from . import native
from .recording import Buffer, Kernels, Program, row_stride

Floats = NDArray[np.float32]
_LINE = 16  # Floats in one line of the processor's cache.


class CpuEagerRunner(EagerRunner):
    def __init__(self, ops: Ops, kernels: Kernels) -> None:
        self.ops, self._kernels, self._finished = ops, kernels, 0

    @property
    def progress(self) -> int:
        """The pool counts too, since one op on a large image may take minutes."""
        return self._finished + int(self._kernels.library.pool_progress(self._kernels.pool))

    def upload(self, values: Floats) -> Floats:
        return values

    def download(self, array: Floats) -> Floats:
        return np.array(array)

    def as_activations(self, array: Floats) -> Buffer:
        return _AtOnce(len(array), self._run).buffer_of(array if array.strides[1] == 4 else array.copy())

    def as_array(self, x: Buffer) -> Floats:
        assert x.array is not None
        return x.array

    def _run(self, op: str, *arguments: Any) -> None:
        program = Program(self._kernels)
        program.record(op, *arguments)
        program.run()
        self._finished += 1


class _AtOnce:
    """The recorder of activations that have one number of rows."""

    def __init__(self, rows: int, run: Callable[..., None]) -> None:
        self._rows, self._run = ctypes.c_int32(rows), run

    def record(self, op: str, *arguments: Any) -> None:
        self._run(op, *arguments)

    def record_call(self, call: Callable[..., None], operands: Sequence[Buffer]) -> None:
        call(*(each.array for each in operands))

    def new_buffer(self, width: int, sampled_only: bool = False, times: int = 1) -> Buffer:
        count, stride = self._rows.value * times, row_stride(width)
        floats = np.empty(count * stride + _LINE, np.float32)
        aligned = floats[-floats.ctypes.data // 4 % _LINE :][: count * stride]
        return self.buffer_of(aligned.reshape(count, stride)[:, :width], times)

    def buffer_of(self, array: Floats, times: int = 1) -> Buffer:
        rows = native.Rows(
            array.ctypes.data, ctypes.addressof(self._rows), array.shape[1], array.strides[0] // 4, times
        )
        return Buffer(rows, self, sampled_only=False, array=array)
