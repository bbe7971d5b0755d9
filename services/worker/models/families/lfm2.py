"""LFM2 and LFM2.5, dense and with experts: short gated convolutions, with attention in a few layers."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ....common.units import round_up
from ...checkpoint.config import Config
from ...checkpoint.unsupported import supported_factor
from ...layers.attention import Attention, qkv_projection
from ...layers.base import Sublayer
from ...layers.block import Block
from ...layers.experts import MixtureOfExperts
from ...layers.linear import Linear
from ...layers.mlp import SwiGLU
from ...layers.recurrent import ShortConvolution
from ...layers.sharding import Replicated, Sharded
from ..architecture import Architecture
from ..decoder_config import FULL, DecoderConfig, read_decoder, read_routing
from ..hybrid_config import read_mixers, read_taps

_CONV, _LINEARS = "conv", ("w1", "w3", "w2")
_BOTH = {"vocab_size": 65536, "num_key_value_heads": 8, "max_position_embeddings": 128000, "rope_theta": 1e6}
_DENSE = _BOTH | {"hidden_size": 2560, "intermediate_size": 12288}
_SPARSE = _BOTH | {"hidden_size": 2048, "intermediate_size": 7168}


class _SwiGLU(SwiGLU):
    linears = _LINEARS


class _Experts(MixtureOfExperts):
    choice_bias_name = "expert_bias"


def build(config: Config) -> Architecture:
    base = _read_base(config, _DENSE)
    width = config.size("block_ff_dim", base.mlp_size)
    if config.get("block_auto_adjust_ff_dim", bool, True):
        width = int(2 * width / 3)
        if config.values.get("block_ffn_dim_multiplier", 1) is not None:
            width = int(config.positive("block_ffn_dim_multiplier", 1.0) * width)
            width = round_up(width, config.size("block_multiple_of", 256))
    return _build(config, base, lambda layer, module: _SwiGLU(module, base.hidden_size, width))


def build_moe(config: Config) -> Architecture:
    base, width = _read_base(config, _SPARSE), config.size("moe_intermediate_size", 1792)
    routing = read_routing(
        config,
        experts=32,
        chosen=4,
        sigmoid=True,
        renormalizes=config.get("norm_topk_prob", bool, True),
        choice_bias=config.get("use_expert_bias", bool, True),
        scale=supported_factor(config, "routed_scaling_factor", 1.0),
    )

    def mlp(layer: int, module: str) -> Sublayer:
        if layer < config.get("num_dense_layers", int, 2):
            return _SwiGLU(module, base.hidden_size, base.mlp_size)
        return _Experts(module, _LINEARS, base.hidden_size, width, routing)

    return _build(config, base, mlp)


def _read_base(config: Config, defaults: Mapping[str, Any]) -> DecoderConfig:
    is_tied = config.get("tie_embedding", bool, config.get("tie_word_embeddings", bool, True))
    renamed = config.with_values(rms_norm_eps=config.positive("norm_eps", 1e-5), tie_word_embeddings=is_tied)
    return read_decoder(renamed, defaults)


def _build(config: Config, base: DecoderConfig, mlp: Callable[[int, str], Sublayer]) -> Architecture:
    attending = set(config.get("full_attn_idxs", list[int], list(range(base.layers))))
    usual = [FULL if layer in attending else _CONV for layer in range(base.layers)]
    kinds = read_mixers(config, "layer_types", usual, {_CONV}, base.layers)
    options = read_taps(config, "conv_L_cache", 3), config.get("conv_bias", bool, False)
    hidden, heads = base.hidden_size, base.heads

    def attention(module: str) -> Sublayer:
        out = Linear([(f"{module}.out_proj", Replicated(hidden))], heads.query_dim)
        norms = base.norm(f"{module}.q_layernorm", heads.size), base.norm(f"{module}.k_layernorm", heads.size)
        return Attention(qkv_projection(module, hidden, heads), out, heads, base.rotary, head_norms=norms)

    def block(layer: int, module: str) -> Block:
        if kinds[layer] == FULL:
            mixer = attention(f"{module}.self_attn")
        else:
            mixer = ShortConvolution(f"{module}.conv", hidden, Sharded(hidden, "channels"), *options)
        before, between = base.norm(f"{module}.operator_norm"), base.norm(f"{module}.ffn_norm")
        return Block(before, mixer, between, mlp(layer, f"{module}.feed_forward"))

    return Architecture(replace(base.decoder(block), norm=base.norm("model.embedding_norm")))
