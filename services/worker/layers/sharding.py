"""How tensor-parallel ranks split a tensor's dimensions. Shards may be uneven, so any number of ranks works."""

import itertools
from abc import ABC, abstractmethod
from dataclasses import dataclass

from ...common.units import ceil_div
from ..checkpoint.parameters import Source
from ..parallel.layout import split_evenly, split_width


@dataclass(frozen=True)
class Shard:
    """A tensor-parallel rank. By default, the only one."""

    tp_rank: int = 0
    tp_size: int = 1
    expert_parallel: bool = False  # Each rank takes some of the experts, and not some of each expert.
    quantization_group: int = 0  # Quantized weights are best split at multiples of this.


class Dim(ABC):
    """One dimension of a stored tensor."""

    size: int

    @abstractmethod
    def kept(self, shard: Shard) -> range: ...

    @property
    def tp_limits(self) -> dict[str, int]:
        """What every rank needs some of, with how many there are."""
        return {}


@dataclass(frozen=True)
class Replicated(Dim):
    size: int

    def kept(self, shard: Shard) -> range:
        return range(self.size)


@dataclass(frozen=True)
class Sharded(Dim):
    size: int
    what: str  # A plural, for people.
    is_grouped: bool = True  # Some matrix has it as its inputs, which quantization divides into groups.

    def kept(self, shard: Shard) -> range:
        return split_width(self.size, shard.tp_size, shard.quantization_group * self.is_grouped)[shard.tp_rank]

    @property
    def tp_limits(self) -> dict[str, int]:
        return {self.what: self.size}


@dataclass(frozen=True)
class Heads:
    """Ranks split the query heads. A KV head that serves the queries of several ranks is held by each of them."""

    queries: int
    kv: int
    size: int

    @property
    def query_dim(self) -> Dim:
        return _OfHeads(self.queries * self.size, self, is_kv=False)

    @property
    def kv_dim(self) -> Dim:
        return _OfHeads(self.kv * self.size, self, is_kv=True)

    def own_queries(self, shard: Shard) -> range:
        return split_evenly(self.queries, shard.tp_size)[shard.tp_rank]

    def own_kv(self, shard: Shard) -> range:
        own, group = self.own_queries(shard), self.queries // self.kv
        return range(own.start // group, ceil_div(own.stop, group))

    def starts(self, shard: Shard) -> tuple[int, ...]:
        """Among the rank's own heads: the first query of each KV head, and then the number of queries."""
        own, group = self.own_queries(shard), self.queries // self.kv
        return (*(max(0, head * group - own.start) for head in self.own_kv(shard)), len(own))

    def shares_first_kv(self, shard: Shard) -> bool:
        """Whether the rank before holds this rank's first KV head too."""
        return self.own_queries(shard).start % (self.queries // self.kv) > 0


@dataclass(frozen=True)
class _OfHeads(Dim):
    size: int
    heads: Heads
    is_kv: bool

    def kept(self, shard: Shard) -> range:
        own = self.heads.own_kv(shard) if self.is_kv else self.heads.own_queries(shard)
        return range(own.start * self.heads.size, own.stop * self.heads.size)

    @property
    def tp_limits(self) -> dict[str, int]:
        return {"attention heads": self.heads.queries}


@dataclass(frozen=True)
class Groups:
    """Things that ranks split whole, and that several dimensions run along."""

    count: int
    what: str  # A plural, for people.

    def own(self, shard: Shard) -> range:
        return split_evenly(self.count, shard.tp_size)[shard.tp_rank]

    def dim(self, size: int) -> Dim:
        return _OfGroups(size, self)


@dataclass(frozen=True)
class _OfGroups(Dim):
    size: int
    groups: Groups

    def kept(self, shard: Shard) -> range:
        own, each = self.groups.own(shard), self.size // self.groups.count
        return range(own.start * each, own.stop * each)

    @property
    def tp_limits(self) -> dict[str, int]:
        return {self.groups.what: self.groups.count}


@dataclass(frozen=True)
class _Within(Dim):
    size: int
    inner: Dim
    offset: int
    part: range  # Of `inner`. The offset is added to its indices.

    def kept(self, shard: Shard) -> range:
        own = self.inner.kept(shard)
        return range(self.offset + max(own.start, self.part.start), self.offset + min(own.stop, self.part.stop))

    @property
    def tp_limits(self) -> dict[str, int]:
        return self.inner.tp_limits


def concatenated(*dims: Dim) -> list[Dim]:
    """For matrices that a checkpoint stores as one, such as q, k and v: where each lies, and how it is split."""
    return [whole for (whole,) in interleaved(1, *dims)]


def interleaved(count: int, *dims: Dim) -> list[list[Dim]]:
    """The same, where each is cut into `count` equal parts, and they take turns. A rank keeps nothing of some parts."""
    *offsets, stride = itertools.accumulate((dim.size // count for dim in dims), initial=0)

    def part(dim: Dim, offset: int, index: int) -> Dim:
        each = dim.size // count
        return _Within(count * stride, dim, offset + index * (stride - each), range(index * each, (index + 1) * each))

    return [[part(dim, offset, index) for index in range(count)] for dim, offset in zip(dims, offsets, strict=True)]


def source_of(tensor: str, shard: Shard, *dims: Dim) -> Source:
    return Source(tensor, tuple(dim.size for dim in dims), tuple(dim.kept(shard) for dim in dims))
