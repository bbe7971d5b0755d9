from dataclasses import replace

from .architecture import Architecture, read_decoder
from .config import Config


def describe(config: Config) -> Architecture:
    base = read_decoder(config, "LlamaForCausalLM", vocab_size=32000, mlp_size=11008, positions=2048)
    bias = config.get("attention_bias", bool, False)
    return replace(base, qkv_bias=bias, output_bias=bias, mlp_bias=config.get("mlp_bias", bool, False))
