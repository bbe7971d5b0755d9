"""DeepSeek V3 and R1, and Kimi K2, which has their layers: latent attention, and experts chosen by groups.

GLM-4.5 and later took over their experts, and GLM-4.7-Flash their attention too.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ....common.errors import quoted
from ...checkpoint.config import Config
from ...checkpoint.unsupported import supported_factor, unsupported
from ...layers.base import Sublayer
from ...layers.block import Block
from ...layers.experts import EXPERT_LINEARS, MOST_GROUPS, MixtureOfExperts, Routing
from ...layers.latent_attention import LatentAttention, LatentSizes
from ...layers.mlp import SwiGLU
from ...layers.mtp import MtpLayer
from ...layers.rotary import yarn_growth
from ..architecture import Architecture, text_alone
from ..decoder_config import DecoderConfig, mtp_tensors, read_decoder, read_routing

_DEFAULTS = {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "moe_intermediate_size": 2048,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "routed_scaling_factor": 2.5,
    "n_group": 8,
    "topk_group": 4,
    "first_k_dense_replace": 3,
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
}
# The publishers' own code has other variants, which no checkpoint of these families uses.
_ONLY = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}


def build(config: Config) -> Architecture:
    return build_with_latents(config, _DEFAULTS, query_latent=1536)


def build_kimi_k25(config: Config) -> Architecture:
    text = text_alone(build(config.section("text_config")), config, towers="vision_tower|mm_projector")
    # transformers' save_pretrained gives the decoder's layers the name of the tower's.
    return replace(text, prefixes=(("language_model.model.blocks.", "model.layers."), *text.prefixes))


def build_with_latents(config: Config, defaults: Mapping[str, Any], query_latent: int) -> Architecture:
    """`query_latent` is the default of `q_lora_rank`, for which null is a value."""
    config = config.with_defaults(defaults)
    rotated = config.size("qk_rope_head_dim", 64)
    base = read_decoder(config.with_values(head_dim=rotated, num_key_value_heads=1), {})
    sizes = LatentSizes(
        hidden=base.hidden_size,
        heads=base.heads.queries,
        query_latent=config.size_unless_null("q_lora_rank", query_latent) or 0,
        latent=config.size("kv_lora_rank", 512),
        plain=config.size("qk_nope_head_dim"),
        rotated=rotated,
        value=config.size("v_head_dim"),
    )
    scale = (sizes.plain + rotated) ** -0.5 * _score_growth(config)
    options = config.get("rope_interleave", bool, True), config.get("attention_bias", bool, False)
    return with_experts(config, base, lambda module: LatentAttention(module, sizes, base.rotary, scale, *options))


def with_experts(config: Config, base: DecoderConfig, attention: Callable[[str], Sublayer]) -> Architecture:
    """The first layers are dense. `config` has the family's defaults."""
    routing, width = read_grouped_routing(config), config.size("moe_intermediate_size")
    first = config.get("first_k_dense_replace", int)
    kinds = config.get("mlp_layer_types", list[str], ["sparse" if i >= first else "dense" for i in range(base.layers)])
    if len(kinds) < base.layers or not set(kinds) <= {"dense", "sparse"}:
        raise config.wrong("mlp_layer_types", f"it must say dense or sparse for each of the {base.layers} layers")
    shared_width = width * config.size("n_shared_experts", 1) if config.values.get("n_shared_experts", 1) else 0

    def experts(module: str) -> Sublayer:
        shared = (
            SwiGLU(f"{module}.shared_experts", base.hidden_size, shared_width, sums=False) if shared_width else None
        )
        return MixtureOfExperts(module, EXPERT_LINEARS, base.hidden_size, width, routing, shared=shared)

    def block(layer: int, module: str) -> Block:
        mlp = (experts if layer == base.layers or kinds[layer] == "sparse" else base.mlp)(f"{module}.mlp")
        return base.block(module, attention(f"{module}.self_attn"), mlp)

    key = "num_mtp_layers" if "num_mtp_layers" in config.values else "num_nextn_predict_layers"
    decoder, unused = base.decoder(block), mtp_tensors(config, key, base.layers, default=1)
    if unused:
        module = f"model.layers.{base.layers}"
        norms, last = (
            (base.norm(f"{module}.enorm"), base.norm(f"{module}.hnorm")),
            base.norm(f"{module}.shared_head.norm"),
        )
        mtp = MtpLayer(norms, f"{module}.eh_proj", base.hidden_size, block(base.layers, module), last)
        decoder = replace(decoder, mtp=mtp)
    return Architecture(decoder, unused=unused)


def read_grouped_routing(config: Config) -> Routing:
    for key, value in _ONLY.items():
        if (given := config.get(key, type(value), value)) != value:
            raise unsupported(config, key, f"it is {quoted(given)}, and only {value} is supported")
    renormalizes = config.get("norm_topk_prob", bool, True)
    routing = read_routing(config, config.size("n_routed_experts"), 8, sigmoid=True, renormalizes=renormalizes)
    groups, chosen_groups = config.size("n_group"), config.size("topk_group")
    if routing.experts % groups or not routing.chosen * groups <= routing.experts * chosen_groups:
        raise config.wrong(
            "n_group", f"{groups} equal groups of experts must leave enough in the {chosen_groups} chosen"
        )
    if chosen_groups >= groups:
        groups = chosen_groups = 1
    elif groups > min(MOST_GROUPS, routing.experts // 2):
        raise unsupported(config, "n_group", f"it is {groups}, and the limit is {MOST_GROUPS}, of two experts or more")
    scale = supported_factor(config, "routed_scaling_factor", 1.0)
    return replace(routing, choice_bias=True, groups=groups, chosen_groups=chosen_groups, scale=scale)


def _score_growth(config: Config) -> float:
    """With `mscale_all_dim`, a longer context also sharpens the part of the scores that does not rotate."""
    rope = config.section("rope_scaling") or config.section("rope_parameters")
    is_scaled = rope.get("rope_type", str, rope.get("type", str, "default")) != "default"
    weight = rope.get("mscale_all_dim", float, 0.0) if is_scaled else 0.0
    return yarn_growth(rope.positive("factor"), weight) ** 2 if weight else 1.0
