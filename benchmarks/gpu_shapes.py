"""The models and workloads that `make gpu-check` times."""

from dataclasses import dataclass
from typing import Any

Config = dict[str, Any]


def _llama(hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, vocab: int, length: int) -> Config:
    return {
        "architectures": ["LlamaForCausalLM"],
        "dtype": "bfloat16",
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "max_position_embeddings": length,
    }


def _with_experts(dense: Config, experts: int, chosen: int, head_size: int) -> Config:
    sizes = {"num_experts": experts, "num_experts_per_tok": chosen, "moe_intermediate_size": dense["intermediate_size"]}
    return dense | sizes | {"architectures": ["Qwen3MoeForCausalLM"], "head_dim": head_size, "norm_topk_prob": True}


def _hybrid(dense: Config, head_size: int, key_heads: int, state_size: int) -> Config:
    heads = {"linear_num_key_heads": key_heads, "linear_num_value_heads": 2 * key_heads, "head_dim": head_size}
    sizes = dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim"), state_size)
    return dense | heads | sizes | {"architectures": ["Qwen3_5ForCausalLM"]}


def _with_quantized(config: Config) -> dict[str, Config]:
    int4, fp8 = {"quant_method": "gptq", "bits": 4, "group_size": 128}, {"quant_method": "fp8"}
    fp8_in_blocks = fp8 | {"weight_block_size": [128, 128]}
    quantized = {"8B-int4": int4, "8B-fp8": fp8_in_blocks}
    return {"8B": config} | {name: config | {"quantization_config": each} for name, each in quantized.items()}


@dataclass(frozen=True)
class Scale:
    models: dict[str, Config]  # config.json, by name.
    cold_bytes: int  # Reading this much leaves nothing useful in the L2 cache.
    rows: tuple[int, ...]  # Of a linear.
    context: int
    long_context: int
    decodes: int  # Sequences in the timed decode attention.
    streams: int
    prompt: int
    answer: int


# The shapes of Llama-3.1-8B, Llama-3.2-1B, Qwen3-30B-A3B and Qwen3.5-9B.
REAL = Scale(
    {
        **_with_quantized(_llama(4096, 14336, 32, 32, 8, 128256, 131072)),
        "1B": _llama(2048, 8192, 16, 32, 8, 128256, 131072) | {"tie_word_embeddings": True},
        "experts": _with_experts(_llama(2048, 768, 48, 32, 4, 151936, 131072), 128, 8, 128),
        "hybrid": _hybrid(_llama(4096, 12288, 32, 16, 4, 248320, 131072), 256, 16, 128),
    },
    cold_bytes=1 << 30,
    rows=(1, 16, 64, 256, 4096),
    context=4096,
    long_context=100_000,
    decodes=64,
    streams=256,
    prompt=128,
    answer=256,
)
TINY = Scale(
    {
        **_with_quantized(_llama(128, 128, 1, 2, 1, 300, 512)),
        "experts": _with_experts(_llama(128, 32, 1, 2, 1, 300, 512), 4, 2, 64),
        "hybrid": _hybrid(_llama(128, 32, 4, 2, 1, 300, 512), 64, 1, 32),
    },
    cold_bytes=1 << 16,
    rows=(1, 16, 40),
    context=64,
    long_context=272,
    decodes=2,
    streams=3,
    prompt=5,
    answer=3,
)
