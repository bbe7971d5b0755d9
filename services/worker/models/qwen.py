from dataclasses import replace

from .architecture import Architecture, read_decoder, read_windows
from .config import Config


def describe_qwen2(config: Config) -> Architecture:
    return replace(_describe(config, "Qwen2ForCausalLM"), qkv_bias=True)


def describe_qwen3(config: Config) -> Architecture:
    bias = config.get("attention_bias", bool, False)
    return replace(_describe(config, "Qwen3ForCausalLM", head_size=128), qk_norm=True, qkv_bias=bias, output_bias=bias)


def _describe(config: Config, name: str, head_size: int = 0) -> Architecture:
    base = read_decoder(
        config, name, vocab_size=151936, mlp_size=22016, positions=32768, kv_heads=32, head_size=head_size
    )
    if not config.get("use_sliding_window", bool, False):
        return base
    window = config.size_unless_null("sliding_window", 4096) or 0
    return replace(base, windows=read_windows(config, base.layers, window, config.get("max_window_layers", int, 28)))
