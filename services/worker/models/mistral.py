from dataclasses import replace

from .architecture import Architecture, read_decoder, read_windows
from .config import Config


def describe(config: Config) -> Architecture:
    base = read_decoder(config, "MistralForCausalLM", vocab_size=32000, mlp_size=14336, positions=131072, kv_heads=8)
    window = config.size_unless_null("sliding_window", 4096) or 0
    return replace(base, windows=read_windows(config, base.layers, window, first_windowed=0))
