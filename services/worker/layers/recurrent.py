"""Layers that keep a state for each sequence, and no keys or values: delta nets, Mamba-2 and short convolutions."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ..backends.ops import Activations
from ..backends.recurrence import Convolution, GatedNorm, Recurrence, history_floats, matrix_floats
from ..cache.spec import CacheSpec
from .base import Context, Cost, Layer, Sublayer
from .linear import Linear
from .sharding import Dim, Groups, Replicated, Shard, concatenated
from .vector import LearnedVector


class State(Layer):
    """A layer's part of each sequence's state."""

    def __init__(self, floats: Callable[[Shard], int]) -> None:
        """Ranks get their layers as a pickle, so `floats` cannot be a lambda."""
        self._floats = floats

    def cache(self, shard: Shard) -> CacheSpec:
        return CacheSpec(0, 0, state_floats=self._floats(shard))


def _history_floats(channels: Sequence[Dim], shard: Shard) -> int:
    return history_floats(sum(len(dim.kept(shard)) for dim in channels))


class CausalConvolution(Sublayer):
    def __init__(self, module: str, channels: Sequence[Dim], taps: int, bias: bool, is_gated: bool = False) -> None:
        """`channels` are the parts of the stored weights, in the order of its input's columns."""
        self.weight = LearnedVector([(f"{module}.weight", dim) for dim in channels], Replicated(1), Replicated(taps))
        self.bias = LearnedVector([(f"{module}.bias", dim) for dim in channels]) if bias else None
        self.history = State(functools.partial(_history_floats, channels))
        self._is_gated = is_gated

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        return {"gated convolution": self._is_gated}

    def prepare(self, context: Context) -> Convolution:
        return Convolution(self.weight.values(context), self.bias and self.bias.values(context), self._is_gated)

    def forward(self, x: Activations, context: Context) -> Activations:
        return context.ops.convolve(x, context.constants[self], context.caches[self.history], context.batch)


class ShortConvolution(Sublayer):
    """LFM2's: out(C * convolution(B * x)), where one projection gives B, C and x."""

    def __init__(self, module: str, hidden_size: int, channels: Dim, taps: int, bias: bool) -> None:
        before, after, x = concatenated(channels, channels, channels)
        hidden, self._channels = Replicated(hidden_size), channels
        self.project = Linear([(f"{module}.in_proj", dim) for dim in (x, before, after)], hidden, bias=bias)
        self.convolution = CausalConvolution(f"{module}.conv", [channels], taps, bias, is_gated=True)
        self.out = Linear([(f"{module}.out_proj", hidden)], channels, bias=bias)

    def cost(self, shard: Shard) -> Cost:
        width = 4 * len(self._channels.kept(shard))
        return Cost(width, self.project.inputs[0].size * width)

    def forward(self, x: Activations, context: Context) -> Activations:
        return self.out.forward(self.convolution.forward(self.project.forward(x, context), context), context)


@dataclass(frozen=True)
class StateHeads:
    """Ranks split the key heads, each with the heads that it serves. Mamba-2 calls them groups."""

    key_heads: Groups
    heads: int
    key_size: int
    value_size: int

    @property
    def head_dim(self) -> Dim:
        return self.key_heads.dim(self.heads)

    @property
    def key_dim(self) -> Dim:
        return self.key_heads.dim(self.key_heads.count * self.key_size)

    @property
    def value_dim(self) -> Dim:
        return self.key_heads.dim(self.heads * self.value_size)

    def own(self, shard: Shard) -> tuple[int, int, int, int]:
        """The same four numbers, for one rank."""
        return len(self.key_heads.own(shard)), len(self.head_dim.kept(shard)), self.key_size, self.value_size

    def state_floats(self, shard: Shard) -> int:
        return matrix_floats(*self.own(shard)[1:])


class RecurrentMixer(Sublayer):
    """A gated delta net, or Mamba-2, whose C, B and x are the queries, keys and values. See `Recurrence`."""

    def __init__(
        self,
        module: str,
        heads: StateHeads,
        project: Linear,
        gates: Linear,
        convolution: CausalConvolution,
        norm_eps: float,
        is_mamba: bool = False,
    ) -> None:
        """`project` gives the queries, keys and values, and then the output's gate. `gates` gives `Recurrence`'s."""

        def for_heads(name: str) -> LearnedVector:
            return LearnedVector([(f"{module}.{name}", heads.head_dim)])

        self.project, self.gates, self.convolution = project, gates, convolution
        self.log_rate, self.step_bias = for_heads("A_log"), for_heads("dt_bias")
        self.skip = for_heads("D") if is_mamba else None
        self.matrices = State(heads.state_floats)
        normed = heads.value_dim if is_mamba else Replicated(heads.value_size)
        self.norm_weight = LearnedVector([(f"{module}.norm.weight", normed)])
        self.out = Linear([(f"{module}.out_proj", project.inputs[0])], heads.value_dim, bias=project.bias)
        self._heads, self._norm_eps = heads, norm_eps

    def cost(self, shard: Shard) -> Cost:
        keys, values = len(self._heads.key_dim.kept(shard)), len(self._heads.value_dim.kept(shard))
        products = self.project.inputs[0].size * (2 * keys + 3 * values)
        return Cost(4 * (keys + values), products + 4 * self._heads.key_size * values)

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        return {"state heads": self._heads.own(Shard()), "norm epsilon": self._norm_eps}

    def prepare(self, context: Context) -> tuple[Recurrence, GatedNorm]:
        heads, is_mamba = self._heads, self.skip is not None
        vectors = (each and each.values(context) for each in (self.log_rate, self.step_bias, self.skip))
        size = heads.value_dim.size // (heads.key_heads.count if is_mamba else heads.heads)
        norm = GatedNorm(self.norm_weight.values(context), size, self._norm_eps, gates_first=is_mamba)
        return Recurrence(*heads.own(context.shard), *vectors), norm

    def forward(self, x: Activations, context: Context) -> Activations:
        ops, (recurrence, norm) = context.ops, context.constants[self]
        projected, gates = self.project.forward(x, context), self.gates.forward(x, context)
        x = self.convolution.forward(projected, context)
        x = ops.recur(x, gates, recurrence, context.caches[self.matrices], context.batch)
        ops.gated_norm(x, projected, norm)
        return self.out.forward(x, context)
