"""Qwen3.5 and its successors, and Qwen3-Next before them: gated delta nets, with attention in every fourth layer."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from ...checkpoint.config import Config
from ...checkpoint.parameters import Kind
from ...checkpoint.unsupported import unsupported
from ...layers.attention import GatedAttention, output_projection
from ...layers.base import Sublayer
from ...layers.block import Block
from ...layers.experts import EXPERT_LINEARS, MixtureOfExperts
from ...layers.linear import Linear
from ...layers.mlp import SigmoidGated, SwiGLU
from ...layers.mtp import MtpLayer
from ...layers.recurrent import CausalConvolution, RecurrentMixer, StateHeads
from ...layers.sharding import Dim, Replicated, concatenated, interleaved
from ..architecture import NESTED_DECODER, Architecture, text_alone
from ..decoder_config import FULL, DecoderConfig, read_decoder, read_routing
from ..hybrid_config import read_mixers, read_state_heads, read_taps
from .qwen_vl import with_qwen3_tower

_LINEAR = "linear_attention"
_ALL = {
    "vocab_size": 248320,
    "num_attention_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "partial_rotary_factor": 0.25,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
_DENSE = _ALL | {"intermediate_size": 12288, "num_key_value_heads": 4}
_SPARSE = _ALL | {"hidden_size": 2048, "num_hidden_layers": 40, "num_key_value_heads": 2, "num_experts": 256}
_NEXT = _SPARSE | {
    "vocab_size": 151936,
    "intermediate_size": 5632,
    "num_hidden_layers": 48,
    "num_experts": 512,
    "num_experts_per_tok": 10,
}
# Many fine-tuned and quantized checkpoints were saved with these.
_MISNESTED = (("model." + "language_model." * 3, "model."), ("model.language_model.visual.", "model.visual."))
_Parts = list[tuple[str, Dim]]
# Where a checkpoint has the queries, keys, values and output gates, and where the recurrence's two gates.
_Projections = Callable[[str, StateHeads], tuple[_Parts, _Parts]]


def build(config: Config) -> Architecture:
    return _with_tower(config, build_text((config.section("text_config") or config), _DENSE))


def build_moe(config: Config) -> Architecture:
    text = (config.section("text_config") or config).with_values(
        norm_topk_prob=True, mlp_only_layers=[], decoder_sparse_step=1
    )
    return _with_tower(config, build_text(text, _SPARSE))


def build_next(config: Config) -> Architecture:
    return build_text(config, _NEXT, _fused_by_key_head)


def _apart(module: str, heads: StateHeads) -> tuple[_Parts, _Parts]:
    qkv = [(f"{module}.in_proj_qkv", dim) for dim in concatenated(heads.key_dim, heads.key_dim, heads.value_dim)]
    gates = [(f"{module}.in_proj_{name}", heads.head_dim) for name in "ab"]
    return [*qkv, (f"{module}.in_proj_z", heads.value_dim)], gates


def _fused_by_key_head(module: str, heads: StateHeads) -> tuple[_Parts, _Parts]:
    count = heads.key_heads.count
    qkvz = interleaved(count, heads.key_dim, heads.key_dim, heads.value_dim, heads.value_dim)
    second, first = interleaved(count, heads.head_dim, heads.head_dim)
    gates = [(f"{module}.in_proj_ba", dim) for dim in (*first, *second)]
    return [(f"{module}.in_proj_qkvz", dim) for dims in qkvz for dim in dims], gates


def build_text(config: Config, defaults: Mapping[str, Any], projections: _Projections = _apart) -> Architecture:
    base = replace(read_decoder(config, defaults, partly_rotary=True), norm_offset=1.0)
    config, hidden = config.with_defaults(defaults), Replicated(base.hidden_size)
    if not config.get("attn_output_gate", bool, True):
        raise unsupported(config, "attn_output_gate", "it is false, and only gated attention is supported")
    period = config.size("full_attention_interval", 4)
    usual = [_LINEAR if (layer + 1) % period else FULL for layer in range(base.layers)]
    kinds = read_mixers(config, "layer_types", usual, {_LINEAR}, base.layers)
    keys = ("linear_num_key_heads", "linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
    heads, taps = read_state_heads(config, *keys), read_taps(config, "linear_conv_kernel_dim", 4)
    mlp = _read_experts(config, base) if "num_experts" in defaults else lambda layer, module: base.mlp(module)

    def delta_net(module: str) -> Sublayer:
        channels = concatenated(heads.key_dim, heads.key_dim, heads.value_dim)
        convolution = CausalConvolution(f"{module}.conv1d", channels, taps, bias=False)
        main, gates = projections(module, heads)
        linears = Linear(main, hidden), Linear(gates, hidden, kind=Kind.FLOAT_MATRIX)
        return RecurrentMixer(module, heads, *linears, convolution, base.norm_eps)

    def block(layer: int, module: str) -> Block:
        if layer == base.layers or kinds[layer] == FULL:
            mixer: Sublayer = _attention(base, f"{module}.self_attn", config.get("attention_bias", bool, False))
        else:
            mixer = delta_net(f"{module}.linear_attn")
        return base.block(module, mixer, mlp(layer, f"{module}.mlp"))

    decoder = base.decoder(block)
    if config.get("mtp_num_hidden_layers", int, 1) and not config.get("mtp_use_dedicated_embeddings", bool, False):
        norms = base.norm("mtp.pre_fc_norm_embedding"), base.norm("mtp.pre_fc_norm_hidden")
        mtp = MtpLayer(norms, "mtp.fc", base.hidden_size, block(base.layers, "mtp.layers.0"), base.norm("mtp.norm"))
        decoder = replace(decoder, mtp=mtp)
    return Architecture(decoder, prefixes=NESTED_DECODER, unused={r"mtp\..*": "for multi-token prediction"})


def _with_tower(config: Config, text: Architecture) -> Architecture:
    if "text_config" not in config.values:
        return text
    text = text_alone(text, config, r"(language_model\.)?visual")
    return with_qwen3_tower(replace(text, prefixes=(*_MISNESTED, *text.prefixes)), config, sections=[11, 11, 10])


def _attention(base: DecoderConfig, module: str, bias: bool) -> GatedAttention:
    """q_proj has each head's query, and then its gate."""
    heads, hidden = base.heads, Replicated(base.hidden_size)
    queries, gates = (
        [(f"{module}.q_proj", dim) for dim in dims]
        for dims in interleaved(heads.queries, heads.query_dim, heads.query_dim)
    )
    qkv = Linear([*queries, *((f"{module}.{name}_proj", heads.kv_dim) for name in "kv")], hidden, bias=bias)
    gate, out = Linear(gates, hidden, bias=bias, role="gate"), output_projection(module, hidden.size, heads, bias)
    return GatedAttention(gate, qkv, out, heads, base.rotary, head_norms=base.head_norms(module))


def _read_experts(config: Config, base: DecoderConfig) -> Callable[[int, str], Sublayer]:
    routing = read_routing(config, experts=256, chosen=8, renormalizes=config.get("norm_topk_prob", bool, True))
    dense, step = config.get("mlp_only_layers", list[int], []), config.size("decoder_sparse_step", 1)
    width, shared_width = config.size("moe_intermediate_size", 512), config.size("shared_expert_intermediate_size", 512)

    def mlp(layer: int, module: str) -> Sublayer:
        if layer in dense or (layer + 1) % step:
            return base.mlp(module)
        expert = SwiGLU(f"{module}.shared_expert", base.hidden_size, shared_width, sums=False)
        shared = SigmoidGated(expert, f"{module}.shared_expert_gate", base.hidden_size)
        return MixtureOfExperts(module, EXPERT_LINEARS, base.hidden_size, width, routing, shared=shared)

    return mlp
