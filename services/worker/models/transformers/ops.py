"""A back end's ops, on the torch tensors that the model's code has, and run at once."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from ....common.units import round_up
from ...backends.cpu import native
from ...backends.cpu.backend import CpuBackend
from ...backends.cpu.ops import describe_attention
from ...backends.cpu.recording import Program, Recording
from ...backends.interface import Backend
from ...backends.ops import AttentionParams, Batch, LayerCache, Matrix
from ...backends.reference.backend import ReferenceBackend
from ...backends.reference.cache import TorchCache
from ...backends.reference.runner import TorchBatch

_GPU_ALIGNMENT = 16


class Inputs(NamedTuple):
    tokens: Tensor
    positions: Tensor
    sampled_rows: Tensor


class TensorOps(Protocol):
    backend: Any
    dtype: torch.dtype  # Of activations, and of the weights that are not matrices.
    device: torch.device

    def inputs(self, batch: Batch) -> Inputs: ...

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None) -> Tensor:
        """`x` has at least one row. It and `bias` are contiguous, and `bias` is float32."""

    def look_up(self, table: Matrix, ids: Tensor) -> Tensor: ...

    def attend(self, qkv: Tensor, attention: AttentionParams, cache: LayerCache, batch: Batch) -> Tensor:
        """Store the keys and values first."""


def ops_for(backend: Backend) -> TensorOps:
    if isinstance(backend, CpuBackend):
        return _OnCpuKernels(backend)
    assert isinstance(backend, ReferenceBackend)
    return _OnTorch(backend)


class _OnTorch:
    """For the reference back end, and for the CUDA one, whose kernels take tensors as they are."""

    def __init__(self, backend: ReferenceBackend) -> None:
        self.backend, self.dtype, self.device = backend, backend.activation_type, backend.device.place

    def inputs(self, batch: TorchBatch) -> Inputs:
        tokens = batch.table[batch.slots, batch.layout.tokens + batch.positions]
        return Inputs(tokens.long(), batch.positions.long(), batch.sampled_rows.long())

    def linear(self, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        return self.backend.linear(x.clone() if x.data_ptr() % _GPU_ALIGNMENT else x, matrix, bias)

    def look_up(self, table: Tensor, ids: Tensor) -> Tensor:
        return table[ids].to(self.dtype)

    def attend(self, qkv: Tensor, attention: AttentionParams, cache: TorchCache, batch: TorchBatch) -> Tensor:
        attended: Tensor = self.backend.store_and_attend(qkv, attention, cache, batch)
        return attended


class _OnCpuKernels:
    """Each op is a program of its own, which reads and writes torch's memory."""

    dtype, device = torch.float32, torch.device("cpu")

    def __init__(self, backend: CpuBackend) -> None:
        self.backend = backend
        torch.set_num_threads(1)  # The kernels' threads have the cores, and torch's would spin against them.

    def inputs(self, batch: Recording) -> Inputs:
        own = batch.batch
        slots, positions = _words(own.slots, own.tokens), _words(own.positions, own.tokens)
        arrays = batch.table[slots, own.tokens_column + positions], positions, _words(own.sampled_rows, own.sampled)
        return Inputs(*(torch.from_numpy(each.astype(np.int64)) for each in arrays))

    def linear(self, x: Tensor, matrix: native.Matrix, bias: Tensor | None) -> Tensor:
        out = _new_rows(len(x), matrix.outputs)
        address = None if bias is None else bias.data_ptr()
        self._run(("linear", _rows(out), _rows(x), matrix, address, None, native.Gating(), 0))
        return out.contiguous()

    def look_up(self, table: native.Matrix, ids: Tensor) -> Tensor:
        """As if each id were the first token of a sequence."""
        out, words = _new_rows(len(ids), table.inputs), ids.to(torch.int32).contiguous()
        slots, positions = torch.arange(len(ids), dtype=torch.int32), torch.zeros_like(words)
        batch = native.Batch(
            tokens=len(ids),
            slots=slots.data_ptr(),
            positions=positions.data_ptr(),
            table=words.data_ptr(),
            table_width=1,
        )
        self._run(("embed", _rows(out), table, batch, 0, 1.0, -1))
        return out.contiguous()

    def attend(self, qkv: Tensor, attention: AttentionParams, cache: LayerCache, batch: Recording) -> Tensor:
        out, rows = _new_rows(len(qkv), attention.heads * attention.head_size), _rows(qkv)
        described = describe_attention(attention, cache, batch)
        self._run(
            ("rotate_and_store", rows, described, batch.batch), ("attend", _rows(out), rows, described, batch.batch)
        )
        return out

    def _run(self, *ops: Sequence[Any]) -> None:
        program = Program(self.backend.kernels)
        for op in ops:
            program.record(*op)
        program.run()


def _new_rows(count: int, width: int) -> Tensor:
    """An op may write to the end of a panel."""
    return torch.empty((count, round_up(width, native.PANEL)), dtype=torch.float32)[:, :width]


def _rows(x: Tensor) -> native.Rows:
    count = ctypes.c_int32(len(x))
    rows = native.Rows(x.data_ptr(), ctypes.addressof(count), x.shape[1], x.stride(0), 1)
    rows.kept_alive = count
    return rows


def _words(address: int, count: int) -> Any:
    return np.frombuffer(ctypes.string_at(address, 4 * count), np.int32)
