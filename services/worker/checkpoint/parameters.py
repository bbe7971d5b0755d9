"""What a model asks of a checkpoint."""

import enum
import math
from dataclasses import dataclass


class Kind(enum.Enum):
    VECTOR = enum.auto()  # Held as float32.
    MATRIX = enum.auto()  # [outputs, inputs], held in the back end's own layout.
    GATED_MATRIX = enum.auto()  # A gate's rows, then as many rows that it gates.


@dataclass(frozen=True)
class Source:
    """The part of a stored tensor that one rank keeps."""

    tensor: str
    shape: tuple[int, ...]  # Of the whole.
    kept: tuple[range, ...]  # For each dimension.


@dataclass(frozen=True)
class Parameter:
    """Its sources' rows, one source after the other."""

    name: str
    kind: Kind
    sources: tuple[Source, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(len(source.kept[0]) for source in self.sources), *map(len, self.sources[0].kept[1:]))

    @property
    def elements(self) -> int:
        return math.prod(self.shape)
