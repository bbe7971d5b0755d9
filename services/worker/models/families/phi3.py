"""Phi-3, Phi-3.5 and Phi-4: Llama's layers, with q, k and v stored as one matrix, and the gate and up as another."""

from collections.abc import Sequence

from ...checkpoint.config import Config
from ...layers.attention import Attention, output_projection
from ...layers.block import Block
from ...layers.linear import Linear
from ...layers.mlp import SwiGLU
from ...layers.sharding import Dim, Replicated, concatenated
from ..architecture import Architecture
from ..decoder_config import read_decoder, read_window

_DEFAULTS = {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
}


class _MLP(SwiGLU):
    def gate_and_up(self, module: str, inner: Dim) -> Sequence[tuple[str, Dim]]:
        return [(f"{module}.gate_up_proj", rows) for rows in concatenated(inner, inner)]


def build(config: Config) -> Architecture:
    base, window = read_decoder(_with_longrope_named(config), _DEFAULTS, partly_rotary=True), read_window(config)
    hidden_size, heads = base.hidden_size, base.heads
    qkv_rows = concatenated(heads.query_dim, heads.kv_dim, heads.kv_dim)

    def block(layer: int, module: str) -> Block:
        qkv = Linear([(f"{module}.self_attn.qkv_proj", rows) for rows in qkv_rows], Replicated(hidden_size))
        out = output_projection(f"{module}.self_attn", hidden_size, heads)
        mlp = _MLP(f"{module}.mlp", hidden_size, base.mlp_size)
        return base.block(module, Attention(qkv, out, heads, base.rotary, window), mlp)

    return Architecture(base.decoder(block))


def _with_longrope_named(config: Config) -> Config:
    """Early checkpoints call it su or yarn."""
    key = "rope_scaling" if config.section("rope_scaling") else "rope_parameters"
    if (rope := config.section(key)).get("rope_type", str, rope.get("type", str, "")) not in ("su", "yarn"):
        return config
    return Config(config.values | {key: rope.values | {"rope_type": "longrope"}})
