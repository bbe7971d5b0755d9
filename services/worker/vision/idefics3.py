"""SmolVLM's projector: each square of patches becomes one row."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..checkpoint.parameters import Parameter
from .ops import Ops, Rows
from .siglip import Siglip
from .tower import Grid, module


@dataclass(frozen=True)
class Idefics3Tower(Siglip):
    prefix = "model.vision_model"
    square: int  # Its side, in patches.

    def terms(self) -> dict[str, object]:
        return super().terms() | {"pixel shuffle": self.square}

    def takes(self, grid: Grid) -> bool:
        return super().takes(grid) and not (grid.high % self.square or grid.wide % self.square)

    def parameters(self) -> Iterator[Parameter]:
        yield from super().parameters()
        inputs = self.width * self.square**2
        yield from module("projector", ["model.connector.modality_projection.proj"], self.outputs, inputs, bias=False)

    def encode(self, ops: Ops, patches: Rows, grid: Grid) -> Rows:
        high, wide = grid.high // self.square, grid.wide // self.square
        squares = super().encode(ops, patches, grid).reshape(high, self.square, wide, -1).swapaxes(1, 2)
        return ops.linear(squares.reshape(high * wide, -1), "projector")
