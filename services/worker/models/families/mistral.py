"""Mistral, which may have sliding windows, Ministral 3, which scales its queries, and Mixtral, with experts."""

from ...checkpoint.config import Config
from ...layers.block import Block
from ...layers.experts import MixtureOfExperts
from ...layers.rotary import QueryScaling
from ..architecture import Architecture
from ..decoder_config import read_decoder, read_routing, read_window, read_windows

_DEFAULTS = {"intermediate_size": 14336, "max_position_embeddings": 131072, "num_key_value_heads": 8}
_MINISTRAL3_DEFAULTS = _DEFAULTS | {
    "vocab_size": 131072,
    "num_hidden_layers": 34,
    "head_dim": 128,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-5,
}
_MINISTRAL3_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "attention_factor": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def build(config: Config) -> Architecture:
    base = read_decoder(config, _DEFAULTS)
    windows = read_windows(config, base.layers, read_window(config, default=4096), first_windowed=0)

    def block(layer: int, module: str) -> Block:
        attention = base.attention(f"{module}.self_attn", window=windows[layer])
        return base.block(module, attention, base.mlp(f"{module}.mlp"))

    return Architecture(base.decoder(block))


def build_ministral3(config: Config) -> Architecture:
    config = config.with_defaults({"rope_parameters": _MINISTRAL3_ROPE})
    base, window = read_decoder(config, _MINISTRAL3_DEFAULTS), read_window(config)
    rope = config.section("rope_scaling") or config.section("rope_parameters")
    growth = rope.get("llama_4_scaling_beta", float, 0.0)
    scaling = QueryScaling(growth, rope.size("original_max_position_embeddings")) if growth else None

    def block(layer: int, module: str) -> Block:
        attention = base.attention(f"{module}.self_attn", window=window, query_scaling=scaling)
        return base.block(module, attention, base.mlp(f"{module}.mlp"))

    return Architecture(base.decoder(block))


def build_mixtral(config: Config) -> Architecture:
    base = read_decoder(config, _DEFAULTS | {"rope_theta": 1e6, "rms_norm_eps": 1e-5})
    window, routing = read_window(config), read_routing(config, experts=8, chosen=2)

    def block(layer: int, module: str) -> Block:
        sizes = base.hidden_size, base.mlp_size
        experts = MixtureOfExperts(f"{module}.block_sparse_moe", ("w1", "w3", "w2"), *sizes, routing)
        return base.block(module, base.attention(f"{module}.self_attn", window=window), experts)

    return Architecture(base.decoder(block))
