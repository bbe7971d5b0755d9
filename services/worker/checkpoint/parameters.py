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
    tensor: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Parameter:
    """Its sources' rows, one source after the other."""

    name: str
    kind: Kind
    sources: tuple[Source, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (sum(source.shape[0] for source in self.sources), *self.sources[0].shape[1:])

    @property
    def elements(self) -> int:
        return math.prod(self.shape)
