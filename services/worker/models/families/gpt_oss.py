"""gpt-oss: attention sinks, a short window in every other layer, and experts with biases and a clamped SwiGLU."""

from ...backends.gating import Gating
from ...checkpoint.config import Config
from ...checkpoint.headers import StoredTensor
from ...checkpoint.names import every_other_row, merge_last_two, transposed
from ...checkpoint.unsupported import supported_factor
from ...layers.block import Block
from ...layers.experts import EXPERT_LINEARS, MixtureOfExperts
from ...layers.sharding import Heads
from ...layers.vector import LearnedVector
from ..architecture import Architecture
from ..decoder_config import read_decoder, read_routing, read_window, read_windows

_DEFAULTS = {
    "vocab_size": 201088,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 36,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "rope_parameters": {
        "rope_type": "yarn",
        "factor": 32.0,
        "truncate": False,
        "original_max_position_embeddings": 4096,
    },
}


class _Experts(MixtureOfExperts):
    """Its stacks alternate gates with the outputs that they gate. Unless they are MXFP4, they are also transposed."""

    router_name = "router"
    stack_endings = (("", "weight"), ("_bias", "bias"), ("_blocks", "weight_packed"), ("_scales", "weight_scale"))

    def split_expert(self, own: StoredTensor, ending: str, count: int) -> list[StoredTensor]:
        if ending in ("", "_blocks"):
            own = merge_last_two(own) if ending else transposed(own)
        return [own] if count == 1 else [every_other_row(own, first) for first in range(count)]


def build(config: Config) -> Architecture:
    base = read_decoder(config.with_values(hidden_act="silu"), _DEFAULTS)
    routing, bias = read_routing(config, experts=128, chosen=4), config.get("attention_bias", bool, True)
    windows = read_windows(config, base.layers, read_window(config, default=128), first_windowed=0, period=2)
    slope, limit = supported_factor(config, "swiglu_alpha", 1.702), supported_factor(config, "swiglu_limit", 7.0)
    gating, sizes = Gating(slope, limit=limit, shift=1), (base.hidden_size, base.mlp_size)

    def block(layer: int, module: str) -> Block:
        sinks = LearnedVector([(f"{module}.self_attn.sinks", Heads(base.heads.queries, 1, 1).query_dim)])
        attention = base.attention(f"{module}.self_attn", bias, bias, window=windows[layer], sinks=sinks)
        return base.block(
            module, attention, _Experts(f"{module}.mlp", EXPERT_LINEARS, *sizes, routing, gating, bias=True)
        )

    return Architecture(base.decoder(block))
