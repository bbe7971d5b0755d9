"""The ops of encoders and pooled heads, as launches of our kernels."""

import torch
from torch import Tensor

from ....common.units import ceil_div, round_up
from ..dtypes import DType
from ..encoders import EncoderAttention, PoolingType
from ..ops import Activation
from .batch import CudaBatch
from .launch import Library, row_threads
from .programs import REDUCE_BYTES, KernelError, encoder_attention_program, program

_THREADS = 128
_ATTENTION_ROWS, _LARGEST_HEAD = 64, 128


class EncoderOps:
    def __init__(self, library: Library, dtype: DType) -> None:
        self._library, self._dtype, self._encoders = library, dtype, program("encoders.cu", dtype)

    def activate(self, x: Tensor, kind: Activation, times: Tensor | None = None) -> Tensor:
        out, width = torch.empty_like(x), x.shape[1]
        if x.dtype is torch.float32:
            columns, operands = width, {"out": None, "x": None, "float_out": out, "float_x": x}
        elif width % 4:
            raise KernelError(f"an MLP's width is {width}, and the kernel needs a multiple of 4")
        else:
            columns, operands = width // 4, {"out": out, "x": x, "float_out": None, "float_x": None}
        self._by_columns("activate", len(x), columns, **operands, times=times, width=width, kind=kind)
        return out

    def add_positions(self, residual: Tensor, positions: Tensor, segments: Tensor | None, batch: CudaBatch) -> None:
        tables = {"by_position": positions, "segments": segments}
        sizes = {"segment_count": 0 if segments is None else len(segments), "width": residual.shape[1]}
        self._by_columns("add_positions", *residual.shape, residual=residual, **tables, **sizes, **batch.token_places)

    def add_layer_norm(
        self, residual: Tensor, x: Tensor | None, weight: Tensor, bias: Tensor | None, eps: float, replaces: bool
    ) -> Tensor:
        out, width = torch.empty_like(residual, dtype=getattr(torch, self._dtype.name)), residual.shape[1]
        operands = {"out": out, "residual": residual, "x": x, "weight": weight, "bias": bias}
        self._library.get(self._encoders, "add_layer_norm", REDUCE_BYTES)(
            len(out), row_threads(width), **operands, width=width, eps=eps, replaces=replaces
        )
        return out

    def rotate(self, qkv: Tensor, attention: EncoderAttention, rotary_table: Tensor, batch: CudaBatch) -> None:
        sizes = {"width": qkv.shape[1] // 3, "head_size": attention.head_size}
        self._by_columns(
            "rotate", len(qkv), sizes["width"], qkv=qkv, angles=rotary_table, positions=batch.positions, **sizes
        )

    def attend_within(self, qkv: Tensor, attention: EncoderAttention, batch: CudaBatch) -> Tensor:
        if (size := attention.head_size) % 8 or size > _LARGEST_HEAD:
            raise KernelError(f"the head size is {size}, and the kernel needs a multiple of 8, up to {_LARGEST_HEAD}")
        out, shared_bytes = qkv.new_empty((len(qkv), qkv.shape[1] // 3)), 8 * _ATTENTION_ROWS * round_up(size, 64)
        self._library.get(encoder_attention_program(self._dtype, size), "attend_within", shared_bytes)(
            (ceil_div(len(qkv), _ATTENTION_ROWS), attention.heads),
            _THREADS,
            out=out,
            qkv=qkv,
            rows=len(qkv),
            scale=size**-0.5,
            **vars(attention),
            **batch.token_places,
        )
        return out

    def pool(self, x: Tensor, kind: PoolingType, batch: CudaBatch) -> Tensor:
        out = x.new_empty((len(batch.sampled_rows), x.shape[1]), dtype=torch.float32)
        rows = {"sampled_rows": batch.sampled_rows, "positions": batch.positions}
        self._by_columns("pool", *out.shape, out=out, x=x, **rows, width=x.shape[1], kind=kind)
        return out

    def _by_columns(self, kernel: str, rows: int, columns: int, /, **arguments: object) -> None:
        self._library.get(self._encoders, kernel)((rows, ceil_div(columns, _THREADS)), _THREADS, **arguments)
