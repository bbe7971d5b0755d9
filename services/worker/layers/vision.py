"""What vision towers have beside the decoder's layers. A tower runs eagerly, whole on rank 0, a slice at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..backends.eager import Array, EagerRunner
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
    windows: Sequence[tuple[int, int]] = ()  # In one that has windows: how many patches, in how many of them in a row.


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
    most_tokens = 0  # Of one slice, where the rest of the worker needs to know.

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


class AnyShapeTower(VisionTower):
    """One whose slices are bounded by their number of tokens."""

    def tokens_for(self, processor: dict[str, Any]) -> object:
        """The most that a slice can have. Anything but a number above 0 is ignored, since the tokenizer reports it."""
        raise NotImplementedError

    def limit_to(self, processor: dict[str, Any], max_model_len: int | None) -> None:
        """Take no larger slice than an image processor with these settings makes, and so keep less memory for one."""
        limits = self.most_tokens, self.tokens_for(processor), max_model_len
        self.most_tokens = min(limit for limit in limits if type(limit) is int and limit > 0)

    @property
    def work_bytes(self) -> int:
        sizes = self.sizes
        of_patch = max(12 * sizes.width, 3 * sizes.width + 3 * sizes.mlp_size)
        return 4 * self.most_tokens * (sizes.merged**2 * of_patch + sizes.outputs)

    def takes(self, grid: Grid) -> bool:
        side = self.sizes.merged
        return (
            min(grid) > 0 == grid.high % side == grid.wide % side
            and grid.high * grid.wide <= self.most_tokens * side**2
        )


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


def axial_angles(places: Sequence[NDArray[np.intp]], pairs: int, theta: float) -> list[NDArray[np.float32]]:
    """Cosines and sines, [patches, axes, pairs], given the patches' places on each axis."""
    angles = np.stack(places, axis=1)[..., None] * theta ** (-np.arange(pairs) / pairs)
    return [function(angles).astype(np.float32) for function in (np.cos, np.sin)]


def rotate_in_place(heads: Array, cos: Array, sin: Array) -> None:
    """The angles are [patches, 1, parts, pairs]. Each head has so many parts, and each part pairs its two halves."""
    halves = heads.reshape(len(heads), -1, cos.shape[2], 2, cos.shape[3])  # A view.
    first, second = halves[..., 0, :], halves[..., 1, :]
    first[...], second[...] = first * cos - second * sin, second * cos + first * sin


def as_residual(x: Activations, context: Context) -> Activations:
    """A linear's output, in float32."""
    runner = context.batch.runner
    return runner.as_activations(runner.as_array(x) + runner.upload(np.zeros(1, np.float32)))


def mean_of_squares(x: Activations, side: int, context: Context) -> Array:
    """A row for each square of the slice's patches."""
    high, wide = (edge // side for edge in context.batch.grid)
    squares = context.batch.runner.as_array(x).reshape(high, side, wide, side, -1)
    total: Array = sum(squares[:, row, :, column] for row in range(side) for column in range(side))
    return total.reshape(high * wide, -1) / side**2
