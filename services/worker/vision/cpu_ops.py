"""On the cpu back end's kernels, with threads of their own. No torch is needed."""

import ctypes
from collections.abc import Mapping
from typing import Any

import numpy as np

from ...common.units import round_up
from ..backends.cpu import native
from ..backends.cpu.backend import CpuBackend
from .ops import Activation, Floats, Ops

_LINE = 16  # Floats.


class CpuOps(Ops):
    def __init__(self, weights: Mapping[str, Any], backend: CpuBackend) -> None:
        super().__init__(weights)
        self._backend = backend  # The matrices last only as long as it does.
        self._kernels = backend.new_kernels()

    @property
    def progress(self) -> int:
        """One op on a large slice may take minutes."""
        return self._finished + int(self._kernels.library.pool_progress(self._kernels.pool))

    def linear(self, x: Floats, name: str) -> Floats:
        matrix = self.weight(name)
        out = _new_rows(len(x), matrix.outputs)
        self._call("linear", _rows(out), _rows(x), ctypes.byref(matrix), _address(self.bias(name)))
        return out

    def norm(self, x: Floats, name: str, eps: float) -> Floats:
        out, weight, bias = _new_rows(*x.shape), _address(self.weight(name)), _address(self.bias(name))
        self._call("norm", _rows(out), _rows(x), weight, bias, ctypes.c_float(eps))
        return out

    def activate(self, x: Floats, kind: Activation, times: Floats | None = None) -> Floats:
        self._call("activate", _rows(x), None if times is None else _rows(times), kind.value)
        return x

    def attend(self, queries: Floats, keys: Floats, values: Floats, heads: int) -> Floats:
        out, size = _new_rows(*queries.shape), queries.shape[1] // heads
        room = _new_floats(heads * round_up(len(keys), native.PANEL) * (size + round_up(size, native.PANEL)))
        self._call("attend", *map(_rows, (out, queries, keys, values)), heads, _address(room))
        return out

    def _call(self, op: str, *arguments: Any) -> None:
        getattr(self._kernels.library, f"vision_{op}")(ctypes.c_void_p(self._kernels.pool), *arguments)
        self._finished += 1


def _new_floats(count: int) -> Floats:
    """From the start of a cache line."""
    floats = np.empty(count + _LINE, np.float32)
    return floats[-floats.ctypes.data // 4 % _LINE :][:count]


def _new_rows(count: int, width: int) -> Floats:
    stride = round_up(width, native.PANEL) + _LINE  # The extra line keeps rows from sharing the cache's sets.
    return _new_floats(count * stride).reshape(count, stride)[:, :width]


def _rows(x: Floats) -> Any:
    x = x if x.strides[1] == 4 else np.ascontiguousarray(x)
    count = ctypes.c_int32(len(x))
    rows = native.Rows(x.ctypes.data, ctypes.addressof(count), x.shape[1], x.strides[0] // 4, 1)
    rows.kept_alive = x, count
    return ctypes.byref(rows)


def _address(values: Floats | None) -> ctypes.c_void_p:
    return ctypes.c_void_p(None if values is None else values.ctypes.data)
