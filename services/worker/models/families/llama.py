"""Llama, and the many models that are saved under its name."""

from ...checkpoint.config import Config
from ...layers.block import Block
from ..architecture import Architecture
from ..decoder_config import read_decoder


def build(config: Config) -> Architecture:
    base = read_decoder(config, {})
    bias, mlp_bias = config.get("attention_bias", bool, False), config.get("mlp_bias", bool, False)

    def block(layer: int, module: str) -> Block:
        attention = base.attention(f"{module}.self_attn", qkv_bias=bias, output_bias=bias)
        return base.block(module, attention, base.mlp(f"{module}.mlp", mlp_bias))

    return Architecture(base.decoder(block))
