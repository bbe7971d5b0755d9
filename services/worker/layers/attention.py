"""Causal attention over the paged KV cache, with grouped queries, rotary positions and an optional sliding window."""

from collections.abc import Mapping
from typing import Any

from ..backends.ops import Activations, AttentionParams
from .base import Context, Cost, Sublayer
from .kv_cache import KVCache
from .linear import Linear
from .norms import RMSNorm
from .rotary import QueryScaling, RotaryEmbedding
from .sharding import Heads, Replicated, Shard
from .vector import LearnedVector


class Attention(Sublayer):
    sees_whole_images = skips_first = False  # As in `AttentionParams`.

    def __init__(
        self,
        qkv: Linear,
        out: Linear,
        heads: Heads,
        rotary: RotaryEmbedding,
        window: int = 0,
        scale: float | None = None,
        head_norms: tuple[RMSNorm, RMSNorm | None] | None = None,
        norms_values: bool = False,
        sinks: LearnedVector | None = None,
        query_scaling: QueryScaling | None = None,
        shared_cache: KVCache | None = None,
    ) -> None:
        """`head_norms` apply to each head's query and key. The other options are as in `AttentionParams`.

        With an earlier layer's `shared_cache`, `qkv` gives only queries.
        """
        self.qkv, self.head_norms, self.rotary, self.query_scaling = qkv, head_norms, rotary, query_scaling
        self.kv_cache = shared_cache or KVCache(out.outputs[0][0].rpartition(".")[0], heads, window)
        self.sinks, self.out, self.heads, self.window, self.scale = sinks, out, heads, window, scale
        self._norms_values, self._stores = norms_values, shared_cache is None

    def cost(self, shard: Shard) -> Cost:
        queries, keys = len(self.heads.query_dim.kept(shard)), len(self.heads.kv_dim.kept(shard))
        width = 2 * (queries + keys)
        return Cost(width, self.qkv.inputs[0].size * width, multiplies_per_position=2 * queries)

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        terms = {"head size": self.heads.size, "window": self.window, "attention scale": self.scale}
        terms |= {"whole images": self.sees_whole_images}
        return terms | {"normed values": self._norms_values, "shared cache": not self._stores}

    def prepare(self, context: Context) -> AttentionParams:
        q_norm, k_norm = (norm.weight.values(context) if norm else None for norm in self.head_norms or (None, None))
        return AttentionParams(
            head_starts=self.heads.starts(context.shard),
            head_size=self.heads.size,
            rotary_size=self.rotary.size,
            rotary_table=context.constants[self.rotary],
            window=self.window,
            q_norm=q_norm,
            k_norm=k_norm,
            norm_eps=self.head_norms[0].eps if self.head_norms else 0.0,
            scale=self.scale,
            pair_distance=self.rotary.rotary.pair_distance,
            norms_values=self._norms_values,
            stores=self._stores,
            sinks=self.sinks.values(context) if self.sinks else None,
            query_scales=context.constants[self.query_scaling] if self.query_scaling else None,
            cache_scales=self.kv_cache.scales(context),
            rotary_axes=context.constants[self.rotary.axes] if self.rotary.axes else None,
            sees_whole_images=self.sees_whole_images,
            skips_first=self.skips_first,
        )

    def project(self, x: Activations, context: Context) -> Activations:
        """Each token's queries, keys and values, side by side."""
        return self.qkv.forward(x, context)

    def store(self, x: Activations, context: Context) -> None:
        """Only put its keys and values in the cache."""
        params, cache = context.constants[self], context.caches[self.kv_cache]
        context.ops.rotate_and_store(self.project(x, context), params, cache, context.batch)

    def attend(self, x: Activations, context: Context) -> Activations:
        params, cache = context.constants[self], context.caches[self.kv_cache]
        return context.ops.store_and_attend(self.project(x, context), params, cache, context.batch)

    def forward(self, x: Activations, context: Context) -> Activations:
        return self.out.forward(self.attend(x, context), context)


class GatedAttention(Attention):
    """Its result is multiplied by the sigmoid of a gate, before the output projection."""

    def __init__(self, gate: Linear, *arguments: Any, **options: Any) -> None:
        self.gate = gate
        super().__init__(*arguments, **options)

    def cost(self, shard: Shard) -> Cost:
        plain, width = super().cost(shard), len(self.heads.query_dim.kept(shard))
        multiplies = plain.multiplies + self.gate.inputs[0].size * width
        return plain._replace(activations=plain.activations + width, multiplies=multiplies)

    def forward(self, x: Activations, context: Context) -> Activations:
        gates, x = self.gate.forward(x, context), self.attend(x, context)
        context.ops.multiply_by_sigmoid(x, gates)
        return self.out.forward(x, context)


def qkv_projection(module: str, hidden_size: int, heads: Heads, bias: bool = False) -> Linear:
    """From the usual three modules."""
    dims = {"q_proj": heads.query_dim, "k_proj": heads.kv_dim, "v_proj": heads.kv_dim}
    return Linear([(f"{module}.{name}", dim) for name, dim in dims.items()], Replicated(hidden_size), bias=bias)


def output_projection(module: str, hidden_size: int, heads: Heads, bias: bool = False) -> Linear:
    return Linear([(f"{module}.o_proj", Replicated(hidden_size))], heads.query_dim, bias=bias)
