"""The ops that apply adapters, as launches of our kernels. The device decides which rows have one, so graphs work."""

import itertools

import torch
from torch import Tensor

from ....common.units import ceil_div
from ..adapters import RANK_MULTIPLE, AdaptedRows, AdapterStack
from ..dtypes import DType
from .batch import CudaBatch
from .launch import Library
from .programs import KernelError, program

_WARPS, _TILE = 8, 16
_THREADS, _SHARED_BYTES = 32 * _WARPS, 4 * _WARPS * _TILE * _TILE


class AdapterOps:
    def __init__(self, library: Library, dtype: DType) -> None:
        self._library, self._adapters = library, program("adapters.cu", dtype)

    def adapt(self, y: Tensor, x: Tensor | None, stack: AdapterStack, rows: AdaptedRows, batch: CudaBatch) -> None:
        if stack.inputs % 8:
            raise KernelError(f"a matrix has {stack.inputs} inputs, and the kernel needs a multiple of 8")
        parts, low = len(stack.starts) - 1, None
        shared = {"slots": batch.slots, "sampled_rows": batch.sampled_rows, "kind": rows, "rows": len(y)}
        shared |= {"table": batch, "part_count": parts, **_tables(stack)}
        is_float = y.dtype is torch.float32
        target = {"elements": None if is_float else y, "floats": y if is_float else None, "outputs": y.shape[1]}
        if stack.whole is not None:
            self._library.get(self._adapters, "replace", _SHARED_BYTES)(
                (len(y), _stretches(stack, _TILE)),
                _THREADS,
                x=x,
                whole=stack.whole,
                inputs=stack.inputs,
                **target,
                **shared,
            )
        if stack.rank:
            low, grid = stack.down.new_empty((len(y), parts, stack.rank)), (len(y), parts * stack.rank // RANK_MULTIPLE)
            self._library.get(self._adapters, "shrink", _SHARED_BYTES)(
                grid, _THREADS, low=low, x=x, down=stack.down, rank=stack.rank, inputs=stack.inputs, **shared
            )
        grid = len(y), ceil_div(_stretches(stack, 32), _WARPS)
        self._library.get(self._adapters, "expand")(
            grid, _THREADS, low=low, **_up(stack), shifts=stack.shifts, **target, **shared
        )

    def adapt_embedding(self, y: Tensor, stack: AdapterStack, batch: CudaBatch, tokens: range, scale: float) -> None:
        self._library.get(self._adapters, "adapt_embedding")(
            (len(y), ceil_div(y.shape[1], _THREADS)),
            _THREADS,
            y=y,
            down=stack.down,
            whole=stack.whole,
            width=y.shape[1],
            first_token=tokens.start,
            tokens=len(tokens),
            scale=scale,
            **_up(stack),
            **_tables(stack),
            **batch.token_places,
        )


def _tables(stack: AdapterStack) -> dict[str, object]:
    return {"parts": stack.parts, "contents": stack.contents, "modules": stack.contents.shape[1]}


def _up(stack: AdapterStack) -> dict[str, object]:
    return {"up": stack.up.mT if stack.rank else None, "rank": stack.rank, "factors": stack.factors}


def _stretches(stack: AdapterStack, columns: int) -> int:
    return sum(ceil_div(end - start, columns) for start, end in itertools.pairwise(stack.starts))
