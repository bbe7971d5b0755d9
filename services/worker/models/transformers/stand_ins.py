"""Made-up weights that take almost no memory or time, so that a model of any size can be tried before it is loaded."""

import enum
import functools
from typing import Any

import torch
from torch import Tensor

from .operand import new_operand, put

_TABLE_SPREAD = 0.1


class Use(enum.Enum):
    PRODUCT, TRANSPOSED_PRODUCT, LOOK_UP, OTHER = range(4)


class StandIn:
    """A matrix in which each output takes two of the inputs. It notes how the model uses it."""

    def __init__(self, shape: torch.Size, seed: int) -> None:
        self._shape, self._seed = shape, seed
        self.uses: set[Use] = set()

    def multiply(self, x: Tensor, place: int, transposed: bool, bias: Tensor | None) -> Tensor:
        self.uses.add(Use.TRANSPOSED_PRODUCT if transposed else Use.PRODUCT)
        outputs, inputs = self._shape[-2:][:: -1 if transposed else 1]
        if x.shape[1] != inputs:
            raise ValueError(f"a matrix of {inputs} inputs is given {x.shape[1]}")
        columns, factors = _taps(outputs, inputs)
        y = (x[:, (columns + self._seed + place) % inputs] * factors).sum(1).to(x.dtype)
        return y if bias is None else y + bias

    def look_up(self, ids: Tensor) -> Tensor:
        self.uses.add(Use.LOOK_UP)
        rows, width = self._shape
        if not all(0 <= each < rows for each in ids.tolist()):
            raise IndexError(f"a table of {rows} rows is asked for row {int(ids.max())}")
        return _TABLE_SPREAD * torch.stack([_normal(width, self._seed * rows + each) for each in ids.tolist()])

    def expose(self) -> None:
        self.uses.add(Use.OTHER)


def give_stand_ins(model: Any) -> dict[str, StandIn]:
    """Fill every parameter and stored vector. Return the matrices' stand-ins by name; tied ones have the same."""
    made: dict[Tensor, Tensor] = {}
    stand_ins = {}
    for seed, (name, parameter) in enumerate(list(model.named_parameters(remove_duplicate=False))):
        if parameter not in made:
            made[parameter] = made_up(name, parameter.shape, seed).to(parameter.dtype)
            if parameter.ndim > 1:
                made[parameter] = new_operand(made[parameter], StandIn(parameter.shape, seed))
        put(model, name, made[parameter])
        if holder := getattr(made[parameter], "holder", None):
            stand_ins[name] = holder
    stored = model.state_dict(keep_vars=True).keys()
    for seed, (name, buffer) in enumerate(model.named_buffers()):  # A gate that starts at zero would hide its path.
        if name in stored and buffer.is_floating_point() and buffer.ndim < 2:
            buffer.copy_(made_up(name, buffer.shape, seed))
    return stand_ins


def made_up(name: str, shape: torch.Size, seed: int) -> Tensor:
    """Of the size that such a tensor usually has. A matrix's rows overlap in memory."""
    if len(shape) > 1:
        return _normal(sum(shape), seed).mul(shape[-1] ** -0.5).as_strided(shape, [1] * len(shape))
    return _normal(shape.numel(), seed).view(shape).mul(0.2).add(0 if "bias" in name else 1)


def _normal(count: int, seed: int) -> Tensor:
    return torch.randn(count, generator=torch.Generator().manual_seed(seed))


@functools.lru_cache(16)
def _taps(outputs: int, inputs: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(inputs, (2, outputs), generator=generator), 0.7 * torch.randn(2, outputs, generator=generator)
