"""Learned numbers that no product reads, held as float32: a norm's scales, a router's bias, or positions."""

from collections.abc import Iterator, Mapping, Sequence

from ..backends.ops import Vector
from ..checkpoint.parameters import Kind, Parameter
from .base import Context, Layer
from .sharding import Dim, Replicated, Shard, source_of


class LearnedVector(Layer):
    def __init__(
        self, tensors: Sequence[tuple[str, Dim]], *columns: Dim, factor: float = 1.0, offset: float = 0.0
    ) -> None:
        """Several tensors are held one after the other. With `columns`, each entry is a row.

        It holds the stored values times `factor`, plus `offset`.
        """
        self.factor, self.offset = factor, offset
        self._tensors, self._columns, self._name = tensors, columns, tensors[0][0]

    def parameters(self, shard: Shard) -> Iterator[Parameter]:
        sources = (source_of(tensor, shard, rows, *self._columns) for tensor, rows in self._tensors)
        yield Parameter(self._name, Kind.VECTOR, tuple(sources), factor=self.factor, offset=self.offset)

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        sizes = [dim.size for dim in (*(rows for _, rows in self._tensors), *self._columns)]
        return {"vector": sizes, "vector's factor": self.factor != 1 and self.factor, "vector's offset": self.offset}

    def values(self, context: Context) -> Vector:
        return context.weights[self._name]


def replicated_vector(tensor: str, size: int, *columns: int) -> LearnedVector:
    return LearnedVector([(tensor, Replicated(size))], *map(Replicated, columns))
