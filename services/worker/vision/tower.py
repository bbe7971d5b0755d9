"""What every tower is, and how it asks for its parameters."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..checkpoint.parameters import Kind, Parameter, Source
from .ops import Activation, Ops, Rows


class Grid(NamedTuple):
    """A slice's patches, which come row by row."""

    high: int
    wide: int


@dataclass(frozen=True)
class Tower(ABC):
    """A transformer over one slice's patches, and its projector."""

    width: int
    mlp_size: int
    heads: int
    layers: int
    activation: Activation
    patch_size: int
    side: int  # In patches, of the square that its positions cover.
    outputs: int  # The decoder's width.

    @property
    def most_patches(self) -> int:
        return self.side**2

    @property
    def work_bytes(self) -> int:
        """A bound on one slice's activations, where attention holds no matrix of scores."""
        return 4 * self.most_patches * (8 * self.width + 3 * self.mlp_size + 4 * self.outputs)

    def takes(self, grid: Grid) -> bool:
        return min(grid) > 0 and grid.high * grid.wide <= self.most_patches

    def terms(self) -> dict[str, object]:
        """For the fingerprint."""
        sizes = [self.width, self.mlp_size, self.heads, self.layers, self.patch_size, self.side, self.outputs]
        return {"sizes": sizes, "activation": self.activation.value}

    def skip_rules(self) -> dict[str, str]:
        return {}

    @abstractmethod
    def parameters(self) -> Iterator[Parameter]: ...

    @abstractmethod
    def encode(self, ops: Ops, patches: Rows, grid: Grid) -> Rows:
        """A patch's row holds its red, then its green, then its blue."""


def parameter(name: str, kind: Kind, tensors: Sequence[str], *shape: int) -> Parameter:
    kept = tuple(map(range, shape))
    return Parameter(f"vision.{name}", kind, tuple(Source(tensor, shape, kept) for tensor in tensors))


def module(name: str, modules: Sequence[str], *shape: int, bias: bool) -> Iterator[Parameter]:
    """A norm, or linears side by side, each of that shape."""
    kind = Kind.VECTOR if len(shape) == 1 else Kind.TABLE
    yield parameter(name, kind, [f"{each}.weight" for each in modules], *shape)
    if bias:
        yield parameter(f"{name}.bias", Kind.VECTOR, [f"{each}.bias" for each in modules], shape[0])


def attend_fused(ops: Ops, qkv: Rows, heads: int) -> Rows:
    width = qkv.shape[1] // 3
    return ops.attend(qkv[:, :width], qkv[:, width : 2 * width], qkv[:, 2 * width :], heads)
