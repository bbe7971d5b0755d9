from dataclasses import replace

from .architecture import Architecture, read_decoder, read_experts, read_windows
from .config import Config


def describe_qwen2(config: Config) -> Architecture:
    return replace(_describe(config, "Qwen2ForCausalLM"), qkv_bias=True)


def describe_qwen3(config: Config) -> Architecture:
    bias = config.get("attention_bias", bool, False)
    return replace(_describe(config, "Qwen3ForCausalLM", head_size=128), qk_norm=True, qkv_bias=bias, output_bias=bias)


def describe_qwen3_moe(config: Config) -> Architecture:
    config = config.with_defaults({"hidden_size": 2048, "num_hidden_layers": 24})
    base = read_decoder(config, "Qwen3MoeForCausalLM", vocab_size=151936, mlp_size=6144, positions=32768, kv_heads=4)
    plain, step = config.get("mlp_only_layers", list[int], []), config.size("decoder_sparse_step", 1)
    experts = replace(
        read_experts(config, base, count=128, chosen=8),
        width=config.size("moe_intermediate_size", 768),
        layers=tuple(layer for layer in range(step - 1, base.layers, step) if layer not in plain),
        module="mlp",
        linears=("gate_proj", "up_proj", "down_proj"),
        renormalizes=config.get("norm_topk_prob", bool, False),
    )
    window = config.size_unless_null("sliding_window", 4096) if config.get("use_sliding_window", bool, False) else 0
    bias, windows = config.get("attention_bias", bool, False), (window or 0,) * base.layers
    return replace(base, experts=experts, windows=windows, qk_norm=True, qkv_bias=bias, output_bias=bias)


def _describe(config: Config, name: str, head_size: int = 0) -> Architecture:
    base = read_decoder(
        config, name, vocab_size=151936, mlp_size=22016, positions=32768, kv_heads=32, head_size=head_size
    )
    if not config.get("use_sliding_window", bool, False):
        return base
    window = config.size_unless_null("sliding_window", 4096) or 0
    return replace(base, windows=read_windows(config, base.layers, window, config.get("max_window_layers", int, 28)))
