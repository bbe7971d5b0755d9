"""What a model asks of a checkpoint."""

import enum
import math
from dataclasses import dataclass, field
from typing import NamedTuple


class Kind(enum.Enum):
    VECTOR = enum.auto()  # Held as float32.
    TABLE = enum.auto()  # A matrix that is never quantized: an embedding, or a vision tower's.
    MATRIX = enum.auto()  # [outputs, inputs], held in the back end's own layout.
    GATED_MATRIX = enum.auto()  # A gate's rows, then as many rows that it gates.
    OUTPUT_MATRIX = enum.auto()  # As the head's, which quantizers leave alone unless they are told otherwise.
    FLOAT_MATRIX = enum.auto()  # Its products stay float32.
    HEAD_MATRICES = enum.auto()  # One for each head, cut from its rows of one source. They are held unquantized.


class HeadRows(NamedTuple):
    heads: int
    kept: range  # Of each head's rows.
    transposed: bool


@dataclass(frozen=True)
class Source:
    """The part of a stored tensor that one rank keeps. A quantized matrix is named as if it were not."""

    tensor: str
    shape: tuple[int, ...]  # Of the whole.
    kept: tuple[range, ...]  # For each dimension.
    transposed: bool = field(default=False, repr=False)  # A whole, square matrix that is stored as [inputs, outputs].

    @property
    def module(self) -> str:
        return self.tensor.removesuffix(".weight")


@dataclass(frozen=True)
class Parameter:
    """Its sources' rows, one source after the other. With experts, each has its own sources, in turn."""

    name: str
    kind: Kind
    sources: tuple[Source, ...]
    experts: range = range(0)
    head_rows: HeadRows | None = None
    factor: float = 1.0  # A vector holds its stored values times this, plus the offset.
    offset: float = 0.0
    is_optional_scale: bool = False  # A vector of numbers above 0. Those that the checkpoint lacks are 1.

    @property
    def shape(self) -> tuple[int, ...]:
        """For one expert, or one head. A convolution's weights make a matrix."""
        if own := self.head_rows:
            shape = len(own.kept), len(self.sources[0].kept[1])
            return shape[::-1] if own.transposed else shape
        rows = sum(len(source.kept[0]) for source in self.sources) // (len(self.experts) or 1)
        rest = self.sources[0].kept[1:]
        return (rows, math.prod(map(len, rest))) if rest else (rows,)

    @property
    def elements(self) -> int:
        return math.prod(self.shape)
