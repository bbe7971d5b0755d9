"""Multi-head latent attention (MLA). A token caches one normed latent and one rotated key, for all heads.

`kv_b_proj` would turn the latent into each head's key and value. It is folded into the queries and the outputs instead,
which leaves attention with one KV head whose values are the first columns of its keys. The two forms round differently,
so prefill uses this one too. Ranks split the heads, and each caches the same latents.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ..backends.ops import Activations, AttentionParams
from ..checkpoint.parameters import HeadRows, Kind, Parameter
from .base import Context, Cost, Sublayer
from .kv_cache import KVCache
from .linear import Linear
from .norms import RMSNorm
from .rotary import RotaryEmbedding
from .sharding import Dim, Heads, Replicated, Shard, source_of

_NORM_EPS = 1e-6  # Of the two latents. The publishers' code and transformers' both ignore rms_norm_eps here.


@dataclass(frozen=True)
class LatentSizes:
    hidden: int
    heads: int
    query_latent: int  # 0 if the queries come from one projection.
    latent: int
    plain: int  # The part of a head's query and key that does not rotate.
    rotated: int
    value: int

    def of_heads(self, size: int) -> Dim:
        return Heads(self.heads, 1, size).query_dim


class LatentAttention(Sublayer):
    skips_first = False  # As in `AttentionParams`.

    def __init__(
        self, module: str, sizes: LatentSizes, rotary: RotaryEmbedding, scale: float, is_interleaved: bool, bias: bool
    ) -> None:
        hidden, queries = Replicated(sizes.hidden), sizes.of_heads(sizes.plain + sizes.rotated)
        self.heads = Heads(sizes.heads, 1, sizes.latent + sizes.rotated)
        self.query_down, self.query_norm = None, None
        if narrow := sizes.query_latent:
            self.query_down = Linear([(f"{module}.q_a_proj", Replicated(narrow))], hidden, bias=bias)
            self.query_norm = RMSNorm(f"{module}.q_a_layernorm", narrow, _NORM_EPS)
        name = "q_b_proj" if narrow else "q_proj"
        self.queries = Linear([(f"{module}.{name}", queries)], Replicated(narrow or sizes.hidden))
        self.latents = Linear([(f"{module}.kv_a_proj_with_mqa", Replicated(self.heads.size))], hidden, bias=bias)
        self.norm = RMSNorm(f"{module}.kv_a_layernorm", sizes.latent, _NORM_EPS)
        self.rotary, self.kv_cache = rotary, KVCache(module, self.heads, is_latent=True)
        self.out = Linear([(f"{module}.o_proj", hidden)], sizes.of_heads(sizes.value), bias=bias)
        self._sizes, self._scale, self._is_interleaved = sizes, scale, is_interleaved
        self._up, self._to_latent, self._to_value = (
            f"{module}.kv_b_proj.{end}" for end in ("weight", "keys", "values")
        )

    def parameters(self, shard: Shard) -> Iterator[Parameter]:
        sizes, heads = self._sizes, len(self.heads.own_queries(shard))
        source = source_of(self._up, shard, sizes.of_heads(sizes.plain + sizes.value), Replicated(sizes.latent))
        keys, values = range(sizes.plain), range(sizes.plain, sizes.plain + sizes.value)
        yield Parameter(self._to_latent, Kind.HEAD_MATRICES, (source,), head_rows=HeadRows(heads, keys, True))
        yield Parameter(self._to_value, Kind.HEAD_MATRICES, (source,), head_rows=HeadRows(heads, values, False))

    def cost(self, shard: Shard) -> Cost:
        sizes, heads, key = self._sizes, len(self.heads.own_queries(shard)), self.heads.size
        query, source = sizes.plain + sizes.rotated, sizes.query_latent or sizes.hidden
        each_head = source * query + sizes.latent * (sizes.plain + sizes.value) + sizes.value * sizes.hidden
        multiplies = sizes.hidden * (sizes.query_latent + key) + heads * each_head
        return Cost(heads * (query + key + sizes.latent + sizes.value), multiplies, heads * (key + sizes.latent))

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        sizes = self._sizes
        return {"latent attention": [sizes.heads, sizes.plain, self._scale, self._is_interleaved]}

    def prepare(self, context: Context) -> AttentionParams:
        return AttentionParams(
            head_starts=self.heads.starts(context.shard),
            head_size=self.heads.size,
            rotary_size=self.rotary.size,
            rotary_table=context.constants[self.rotary],
            k_norm=self.norm.weight.values(context),
            norm_eps=self.norm.eps,
            scale=self._scale,
            cache_scales=self.kv_cache.scales(context),
            latent_size=self._sizes.latent,
            is_interleaved=self._is_interleaved,
            skips_first=self.skips_first,
        )

    def store(self, x: Activations, context: Context) -> Activations:
        """Put its latents in the cache. Return the folded queries."""
        ops, place = context.ops, (context.constants[self], context.caches[self.kv_cache], context.batch)
        latents = self.latents.forward(x, context)
        if self.query_down and self.query_norm:
            x = self.query_norm.of_output(self.query_down.forward(x, context), context)
        unfolded = self.queries.forward(x, context)
        queries = ops.per_head_linear(unfolded, context.weights[self._to_latent], self.heads.size)
        ops.store_latents(queries, unfolded, latents, *place)
        return queries

    def forward(self, x: Activations, context: Context) -> Activations:
        ops, place = context.ops, (context.constants[self], context.caches[self.kv_cache], context.batch)
        queries = self.store(x, context)
        values = ops.per_head_linear(ops.attend(queries, *place), context.weights[self._to_value], self._sizes.value)
        return self.out.forward(values, context)
