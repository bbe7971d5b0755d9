"""The models and workloads that `make gpu-check` times."""

from dataclasses import dataclass
from typing import Any


def _llama(hidden: int, mlp: int, layers: int, heads: int, kv_heads: int, vocab: int, tied: bool) -> dict[str, Any]:
    return {
        "architectures": ["LlamaForCausalLM"],
        "dtype": "bfloat16",
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocab,
        "tie_word_embeddings": tied,
        "max_position_embeddings": 8192,
    }


@dataclass(frozen=True)
class Scale:
    models: dict[str, dict[str, Any]]  # config.json, by name.
    cold_bytes: int  # Reading this much leaves nothing useful in the L2 cache.
    rows: tuple[int, ...]  # Of a linear.
    context: int
    decodes: int  # Sequences in the timed decode attention.
    streams: int
    prompt: int
    answer: int


# The shapes of Llama-3.2-1B and Llama-3.1-8B.
REAL = Scale(
    {"1B": _llama(2048, 8192, 16, 32, 8, 128256, True), "8B": _llama(4096, 14336, 32, 32, 8, 128256, False)},
    cold_bytes=1 << 30,
    rows=(1, 16, 64, 256, 4096),
    context=4096,
    decodes=64,
    streams=256,
    prompt=128,
    answer=256,
)
TINY = Scale(
    {"8B": _llama(128, 64, 1, 2, 1, 300, False)},
    cold_bytes=1 << 16,
    rows=(1, 16, 40),
    context=272,
    decodes=2,
    streams=3,
    prompt=5,
    answer=3,
)
