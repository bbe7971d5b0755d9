"""What the model's code holds in place of a matrix.

It has the matrix's shape and type, and no values. A product with it or a look-up in it goes to whatever does hold them,
so the modules around it, and their subclasses, run as they were written.
"""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional

_FACTS = {"dtype", "device", "shape", "ndim", "requires_grad", "is_cuda", "is_meta", "size", "dim", "is_floating_point"}


class Holder(Protocol):
    """`place` says which matrix of a stack of experts, and is 0 for any other."""

    def multiply(self, x: Tensor, place: int, transposed: bool, bias: Tensor | None) -> Tensor:
        """`x` is [rows, inputs]. The matrix is [outputs, inputs], or the other way round if `transposed`."""

    def look_up(self, ids: Tensor) -> Tensor:
        """A row for each of a flat list of ids."""

    def expose(self) -> None:
        """The code is about to use the operand as an ordinary tensor."""


class Operand(Tensor):
    holder: Holder
    place: int

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, function.__name__
        with torch._C.DisableTorchFunctionSubclass():
            if (handler := _HANDLERS.get(name)) and (result := handler(*args, **kwargs)) is not None:
                return result
            if (getattr(function, "__self__").__name__ if name == "__get__" else name) not in _FACTS:  # noqa: B009
                _expose([args, list(kwargs.values())])
            return function(*args, **kwargs)


def new_operand(like: Tensor, holder: Holder, place: int = 0) -> Operand:
    operand: Operand = like.as_subclass(Operand)
    operand.holder, operand.place = holder, place
    return operand


def put(model: nn.Module, name: str, tensor: Tensor) -> None:
    """In the place of that parameter or buffer."""
    path, _, own = name.rpartition(".")
    module = model.get_submodule(path)
    slots: dict[str, Any] = module._parameters if own in module._parameters else module._buffers
    slots[own] = tensor


def _expose(value: Any) -> None:
    if isinstance(value, Operand):
        value.holder.expose()
    elif isinstance(value, list | tuple):
        for each in value:
            _expose(each)


def _product(x: Any, matrix: Any, transposed: bool, bias: Any = None) -> Tensor | None:
    if not isinstance(matrix, Operand) or matrix.ndim != 2 or isinstance(x, Operand):
        return None
    if bias is not None and bias.ndim != 1:
        return None
    _expose(bias)
    y = matrix.holder.multiply(x.reshape(-1, x.shape[-1]), matrix.place, transposed, bias)
    return y.view(*x.shape[:-1], y.shape[1])


def _linear(input: Any, weight: Any, bias: Any = None) -> Tensor | None:
    return _product(input, weight, False, bias)


def _matmul(x: Any, other: Any, **options: Any) -> Tensor | None:
    return None if options else _product(x, other, True)


def _addmm(bias: Any, x: Any, matrix: Any, **options: Any) -> Tensor | None:
    return None if options else _product(x, matrix, True, bias)


def _embedding(ids: Tensor, table: Any, max_norm: float | None = None, **_: Any) -> Tensor | None:
    if not isinstance(table, Operand) or max_norm is not None:
        return None
    return table.holder.look_up(ids.flatten()).view(*ids.shape, table.shape[1])


def _one_expert(stack: Any, index: Any) -> Tensor | None:
    is_one = type(index) is int or (type(index) is Tensor and index.ndim == 0)
    if not (isinstance(stack, Operand) and stack.ndim == 3 and is_one):
        return None
    return new_operand(stack[place := int(index)], stack.holder, place)


_HANDLERS: dict[str, Callable[..., Tensor | None]] = {
    functional.linear.__name__: _linear,
    functional.embedding.__name__: _embedding,
    "matmul": _matmul,
    "addmm": _addmm,
    "__getitem__": _one_expert,
}
