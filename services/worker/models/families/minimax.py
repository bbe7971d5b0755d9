"""MiniMax-M2: experts chosen by a sigmoid, partly rotary heads, and norms that span all heads."""

from collections.abc import Mapping

from ...backends.composite import WideNorm
from ...backends.ops import Activations
from ...checkpoint.config import Config
from ...layers.attention import Attention, output_projection, qkv_projection
from ...layers.base import Context, Layer
from ...layers.block import Block
from ...layers.experts import MixtureOfExperts
from ...layers.sharding import Heads
from ...layers.vector import LearnedVector
from ..architecture import Architecture
from ..decoder_config import DecoderConfig, mtp_tensors, read_decoder, read_routing

_DEFAULTS = {
    "vocab_size": 200064,
    "hidden_size": 3072,
    "intermediate_size": 1536,
    "num_hidden_layers": 62,
    "num_attention_heads": 48,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 196608,
    "rope_theta": 5e6,
}
# The publisher's config names variants that no checkpoint uses.
_ONLY = {"scoring_func": "sigmoid", "qk_norm_type": "per_layer", "use_qk_norm": True, "use_routing_bias": True}


class _NormAcrossHeads(Layer):
    """One RMS norm over all query heads, and one over all key heads. Ranks sum their squares."""

    def __init__(self, module: str, heads: Heads, eps: float) -> None:
        tensors = [(f"{module}.q_norm.weight", heads.query_dim), (f"{module}.k_norm.weight", heads.kv_dim)]
        self.weight, self._heads, self._eps = LearnedVector(tensors), heads, eps

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        return {"norm epsilon": self._eps}

    def prepare(self, context: Context) -> WideNorm:
        heads, shard = self._heads, context.shard
        queries, keys = len(heads.query_dim.kept(shard)), len(heads.kv_dim.kept(shard))
        first_counted = queries + heads.size * heads.shares_first_kv(shard)
        widths = heads.query_dim.size, heads.kv_dim.size
        return WideNorm(self.weight.values(context), queries, keys, first_counted, *widths, self._eps)

    def apply(self, qkv: Activations, context: Context) -> None:
        ops, norm = context.ops, context.constants[self]
        ops.normalize(qkv, context.all_reduce(ops.sum_squares(qkv, norm)), norm)


class _Attention(Attention):
    def __init__(self, module: str, base: DecoderConfig) -> None:
        sizes = base.hidden_size, base.heads
        super().__init__(qkv_projection(module, *sizes), output_projection(module, *sizes), base.heads, base.rotary)
        self.norm = _NormAcrossHeads(module, base.heads, base.norm_eps)

    def project(self, x: Activations, context: Context) -> Activations:
        self.norm.apply(qkv := super().project(x, context), context)
        return qkv


class _Experts(MixtureOfExperts):
    choice_bias_name = "e_score_correction_bias"


def build(config: Config) -> Architecture:
    for key, value in _ONLY.items():
        if config.get(key, type(value), value) != value:
            raise config.wrong(key, f"only {value} is supported", "serve another model")
    base = read_decoder(config, _DEFAULTS, partly_rotary=True)
    routing = read_routing(config, experts=256, chosen=8, sigmoid=True, choice_bias=True)

    def block(layer: int, module: str) -> Block:
        sizes = base.hidden_size, base.mlp_size
        experts = _Experts(f"{module}.block_sparse_moe", ("w1", "w3", "w2"), *sizes, routing)
        return base.block(module, _Attention(f"{module}.self_attn", base), experts)

    return Architecture(base.decoder(block), unused=mtp_tensors(config, "num_mtp_modules", base.layers))
