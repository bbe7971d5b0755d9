"""GLM-4.5 to 4.7, with DeepSeek's experts and half-rotary heads, and GLM-4.7-Flash, with its latent attention too."""

from ...checkpoint.config import Config
from ...layers.attention import Attention
from ..architecture import Architecture
from ..decoder_config import read_decoder
from .deepseek import build_with_latents, with_experts

_BOTH = {"rms_norm_eps": 1e-5, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_DEFAULTS = _BOTH | {
    "vocab_size": 151552,
    "intermediate_size": 10944,
    "moe_intermediate_size": 1408,
    "num_hidden_layers": 46,
    "num_attention_heads": 96,
    "max_position_embeddings": 131072,
    "n_routed_experts": 128,
    "partial_rotary_factor": 0.5,
}
_FLASH_DEFAULTS = _BOTH | {
    "vocab_size": 154880,
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "moe_intermediate_size": 1536,
    "num_hidden_layers": 47,
    "num_attention_heads": 20,
    "max_position_embeddings": 202752,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "routed_scaling_factor": 1.8,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
}


def build(config: Config) -> Architecture:
    config = config.with_defaults(_DEFAULTS)
    base = read_decoder(config, {"num_key_value_heads": 8}, partly_rotary=True)
    bias, has_norms = config.get("attention_bias", bool, False), config.get("use_qk_norm", bool, False)

    def attention(module: str) -> Attention:
        return base.attention(module, qkv_bias=bias, head_norms=base.head_norms(module) if has_norms else None)

    return with_experts(config, base, attention)


def build_flash(config: Config) -> Architecture:
    return build_with_latents(config, _FLASH_DEFAULTS, query_latent=768)
