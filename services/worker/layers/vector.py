"""Learned numbers that no product reads, held as float32: a norm's scales, a router's bias, or positions."""

from collections.abc import Iterator, Mapping, Sequence

from ..backends.ops import Vector
from ..checkpoint.parameters import Kind, Parameter
from .base import Context, Layer
from .sharding import Dim, Replicated, Shard, source_of


class LearnedVector(Layer):
    def __init__(self, tensors: Sequence[tuple[str, Dim]], *columns: Dim) -> None:
        """Several tensors are held one after the other. With `columns`, each entry is a row."""
        self._tensors, self._columns, self._name = tensors, columns, tensors[0][0]

    def parameters(self, shard: Shard) -> Iterator[Parameter]:
        sources = (source_of(tensor, shard, rows, *self._columns) for tensor, rows in self._tensors)
        yield Parameter(self._name, Kind.VECTOR, tuple(sources))

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        return {"vector": [dim.size for dim in (*(rows for _, rows in self._tensors), *self._columns)]}

    def values(self, context: Context) -> Vector:
        return context.weights[self._name]


def replicated_vector(tensor: str, size: int, *columns: int) -> LearnedVector:
    return LearnedVector([(tensor, Replicated(size))], *map(Replicated, columns))
