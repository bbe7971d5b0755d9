from dataclasses import replace

from .architecture import Architecture, read_decoder, read_experts, read_windows
from .config import Config


def describe(config: Config) -> Architecture:
    base = read_decoder(config, "MistralForCausalLM", vocab_size=32000, mlp_size=14336, positions=131072, kv_heads=8)
    window = config.size_unless_null("sliding_window", 4096) or 0
    return replace(base, windows=read_windows(config, base.layers, window, first_windowed=0))


def describe_mixtral(config: Config) -> Architecture:
    config = config.with_defaults({"rope_theta": 1e6, "rms_norm_eps": 1e-5})
    base = read_decoder(config, "MixtralForCausalLM", vocab_size=32000, mlp_size=14336, positions=131072, kv_heads=8)
    window = config.size("sliding_window") if config.values.get("sliding_window") is not None else 0
    return replace(base, windows=(window,) * base.layers, experts=read_experts(config, base, count=8, chosen=2))
