"""Qwen2 has biases on q, k and v. Qwen3 norms each head's query and key instead, and may have experts."""

from ...checkpoint.config import Config
from ...layers.attention import Attention
from ...layers.base import Sublayer
from ...layers.block import Block
from ...layers.experts import EXPERT_LINEARS, MixtureOfExperts
from ..architecture import Architecture
from ..decoder_config import DecoderConfig, read_decoder, read_routing, read_window, read_windows

_DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
}
_MOE_DEFAULTS = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24, "num_key_value_heads": 4}


def build_qwen2(config: Config) -> Architecture:
    base = read_decoder(config, _DEFAULTS)
    windows = _read_windows(config, base.layers)

    def block(layer: int, module: str) -> Block:
        attention = base.attention(f"{module}.self_attn", qkv_bias=True, window=windows[layer])
        return base.block(module, attention, base.mlp(f"{module}.mlp"))

    return Architecture(base.decoder(block))


def build_qwen3(config: Config) -> Architecture:
    base = read_decoder(config, _DEFAULTS | {"head_dim": 128})
    windows, bias = _read_windows(config, base.layers), config.get("attention_bias", bool, False)

    def block(layer: int, module: str) -> Block:
        attention = _qwen3_attention(base, f"{module}.self_attn", bias, windows[layer])
        return base.block(module, attention, base.mlp(f"{module}.mlp"))

    return Architecture(base.decoder(block))


def build_qwen3_moe(config: Config, experts: type[MixtureOfExperts] = MixtureOfExperts) -> Architecture:
    base = read_decoder(config, _DEFAULTS | _MOE_DEFAULTS)
    routing = read_routing(config, experts=128, chosen=8, renormalizes=config.get("norm_topk_prob", bool, False))
    dense, step = config.get("mlp_only_layers", list[int], []), config.size("decoder_sparse_step", 1)
    width, bias = config.size("moe_intermediate_size", 768), config.get("attention_bias", bool, False)
    window = read_window(config, default=4096) if config.get("use_sliding_window", bool, False) else 0

    def mlp(layer: int, module: str) -> Sublayer:
        if layer in dense or (layer + 1) % step:
            return base.mlp(module)
        return experts(module, EXPERT_LINEARS, base.hidden_size, width, routing)

    def block(layer: int, module: str) -> Block:
        attention = _qwen3_attention(base, f"{module}.self_attn", bias, window)
        return base.block(module, attention, mlp(layer, f"{module}.mlp"))

    return Architecture(base.decoder(block))


def _qwen3_attention(base: DecoderConfig, module: str, bias: bool, window: int) -> Attention:
    return base.attention(module, qkv_bias=bias, output_bias=bias, window=window, head_norms=base.head_norms(module))


def _read_windows(config: Config, layers: int) -> list[int]:
    if not config.get("use_sliding_window", bool, False):
        return [0] * layers
    return read_windows(config, layers, read_window(config, default=4096), config.get("max_window_layers", int, 28))
