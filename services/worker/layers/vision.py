"""What vision towers have beside the decoder's layers. A tower runs eagerly, whole on rank 0, a slice at a time."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from ..backends.eager import EagerRunner
from ..backends.ops import Activation, Activations
from ..checkpoint.parameters import Kind
from .base import Context, Sublayer
from .linear import Linear, unquantized_linear
from .sharding import Replicated


class Grid(NamedTuple):
    """A slice's patches, which come row by row."""

    high: int
    wide: int


class SliceBatch(NamedTuple):
    """A tower's batch: the patches of one slice of an image."""

    runner: EagerRunner
    grid: Grid
    rotary: Any = None  # The cosines and sines, in a tower that has rotary positions.


@dataclass(frozen=True)
class TowerSizes:
    width: int
    mlp_size: int
    heads: int
    layers: int
    activation: Activation
    patch_size: int
    side: int  # In patches, of the square that its positions cover.
    outputs: int  # The decoder's width.
    merged: int = 1  # The side of the square of patches that makes a token.


class VisionTower(Sublayer):
    """A transformer and its projector. Its input has a row for each patch: the red, then the green, then the blue."""

    sizes: TowerSizes

    @property
    def work_bytes(self) -> int:
        """A bound on one slice's activations, where attention holds no matrix of scores."""
        sizes = self.sizes
        return 4 * sizes.side**2 * (8 * sizes.width + 3 * sizes.mlp_size + 4 * sizes.outputs)

    def takes(self, grid: Grid) -> bool:
        are_whole = grid.high % self.sizes.merged == grid.wide % self.sizes.merged == 0
        return min(grid) > 0 and are_whole and grid.high * grid.wide <= self.sizes.side**2

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        return {"patches across": self.sizes.side}


class BidirectionalAttention(Sublayer):
    """Every patch sees every other, so there is no mask and no cache."""

    def __init__(self, module: str, out: str, width: int, heads: int, bias: bool) -> None:
        """`out` is the name of the output projection within the module."""
        projections = [(f"{module}.{letter}_proj", Replicated(width)) for letter in "qkv"]
        self.qkv = Linear(projections, Replicated(width), bias=bias, kind=Kind.TABLE)
        self.out = unquantized_linear(f"{module}.{out}", width, width, bias=bias)
        self.width, self.heads = width, heads

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        return {"head size": self.width // self.heads}

    def project(self, x: Activations, context: Context) -> Activations:
        """Each patch's queries, keys and values, side by side."""
        return self.qkv.forward(x, context)

    def forward(self, x: Activations, context: Context) -> Activations:
        runner, width = context.batch.runner, self.width
        qkv = runner.as_array(self.project(x, context))
        queries, keys, values = (runner.as_activations(qkv[:, at : at + width]) for at in range(0, 3 * width, width))
        return self.out.forward(context.ops.attend_all(queries, keys, values, self.heads), context)
