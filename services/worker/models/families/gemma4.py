"""Gemma 4: Gemma 3's block with a learned scale, and full layers that have wider heads than the windowed ones.

The larger models may have experts beside each MLP. In E2B and E4B the last layers use earlier layers' keys and values,
and every layer has an embedding of its own for each token.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace

from ...backends.gating import GELU_TANH
from ...backends.ops import Activations
from ...checkpoint.config import Config
from ...checkpoint.names import Rename
from ...checkpoint.unsupported import unsupported
from ...layers.attention import Attention, output_projection
from ...layers.base import Context, Layer, Sublayer
from ...layers.block import Block
from ...layers.decoder import Decoder, SideInput
from ...layers.embedding import Embedding
from ...layers.experts import EXPERT_LINEARS, MixtureOfExperts
from ...layers.linear import Linear
from ...layers.mlp import SwiGLU
from ...layers.norms import NormedOutput, RMSNorm
from ...layers.rotary import RotaryEmbedding, read_rotary
from ...layers.sharding import Heads, Replicated
from ...layers.vector import LearnedVector, replicated_vector
from ...layers.vision import VisionTower
from ..architecture import Architecture, text_alone, with_images
from ..decoder_config import FULL, SLIDING, DecoderConfig, read_layer_types, read_routing, read_window
from .gemma3 import DEFAULTS, between_norms, gemma_decoder, read_gemma
from .gemma4_vision import UNIFIED_PREFIXES, Gemma4Tower, UnifiedEmbedder

_ROPE = {
    SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}
_BOTH = DEFAULTS | {"vocab_size": 262144, "num_hidden_layers": 30, "rope_parameters": _ROPE}
_DEFAULTS = _BOTH | {"sliding_window": 512, "hidden_size_per_layer_input": 256}
_UNIFIED_DEFAULTS = _BOTH | {"sliding_window": 1024, "max_position_embeddings": 262144}
_TOWERS = "vision_tower|audio_tower|embed_vision|embed_audio|vision_embedder"
_AUDIO = r"(model\.)?(audio_tower|embed_audio)\..*"
_NO_AUDIO = "Text and images are served. Tokenyard lacks this model's audio encoder, and does not load it."


class _PerLayerEmbeddings(SideInput):
    """Every layer's, side by side: a row of a table, plus a projection of the token's embedding, over the root of 2."""

    def __init__(self, base: DecoderConfig, vocab_size: int, size: int) -> None:
        self.size, self.width, hidden, half = size, base.layers * size, base.hidden_size, 0.5**0.5
        self.table = Embedding("model.embed_tokens_per_layer", vocab_size, self.width, size**0.5 * half)
        self.projection = Linear([("model.per_layer_model_projection", Replicated(self.width))], Replicated(hidden))
        # Dividing a norm's input by the root of the hidden size is the same as multiplying its epsilon by that size.
        self.norm = RMSNorm("model.per_layer_projection_norm", size, base.norm_eps * hidden, factor=half)

    def forward(self, x: Activations, context: Context) -> Activations:
        rows, projected = self.table.forward(context), self.projection.forward(context.ops.narrow(x), context)
        context.ops.add(rows, self.norm.of_output(projected, context))
        return rows


class _PerLayerInput(Sublayer):
    """The residual stream gates this layer's embedding."""

    def __init__(self, module: str, hidden_size: int, size: int, layer: int) -> None:
        hidden, own, self._first_column = Replicated(hidden_size), Replicated(size), layer * size
        self.gate = Linear([(f"{module}.per_layer_input_gate", own)], hidden)
        self.out = Linear([(f"{module}.per_layer_projection", hidden)], own)

    def forward(self, x: Activations, context: Context) -> Activations:
        gates = self.gate.forward(context.ops.narrow(x), context)
        context.ops.gate(gates, context.side_input, self._first_column, GELU_TANH)
        return self.out.forward(gates, context)


class _Experts(MixtureOfExperts):
    """Its module is the block's own."""

    router_name = "router.proj"
    stack_endings = (*MixtureOfExperts.stack_endings, ("_packed", "weight_packed"), ("_scale", "weight_scale"))

    def renames(self) -> Mapping[str, Rename]:
        """Some quantized checkpoints have the experts under `moe`, as vLLM does."""
        modules = f"{self.module}.experts", f"{self.module}.moe.experts"
        return dict.fromkeys(modules, lambda suffix, tensor: self.unstack(f"experts.{suffix}", tensor))


class _ExpertsBesideMLP(Layer):
    """Each of the router, the experts and the MLP has a norm of its own."""

    def __init__(self, module: str, text: Config, base: DecoderConfig) -> None:
        hidden = base.hidden_size
        self.mlp_norm = base.norm(f"{module}.post_feedforward_layernorm_1")
        self.router_scale = LearnedVector([(f"{module}.router.scale", Replicated(hidden))], factor=hidden**-0.5)
        self.before = base.norm(f"{module}.pre_feedforward_layernorm_2")
        routing = read_routing(text, text.size("num_experts"), text.size("top_k_experts"))
        width = text.size(
            "moe_intermediate_size" if text.values.get("moe_intermediate_size") else "expert_intermediate_size"
        )
        scales = replicated_vector(f"{module}.router.per_expert_scale", routing.experts)
        self.experts = _Experts(module, EXPERT_LINEARS, hidden, width, routing, GELU_TANH, expert_scales=scales)
        self.after = base.norm(f"{module}.post_feedforward_layernorm_2")

    def add_to(self, mlp_output: Activations, residual: Activations, context: Context) -> Activations:
        total = self.mlp_norm.of_output(mlp_output, context)
        routed = context.ops.add_norm(residual, None, self.router_scale.values(context), self.before.eps)
        mixed = self.experts.mix(routed, self.before.add_and_forward(residual, None, context), context)
        context.ops.add(total, self.after.of_output(mixed, context))
        return total


class _Block(Block):
    mlp: NormedOutput

    def __init__(self, module: str, base: DecoderConfig, attention: Attention, mlp: SwiGLU) -> None:
        super().__init__(*between_norms(base, module, attention, mlp))
        self.experts: _ExpertsBesideMLP | None = None
        self.per_layer: NormedOutput | None = None
        self.scale = replicated_vector(f"{module}.layer_scalar", 1)

    def forward(self, residual: Activations, x: Activations | None, context: Context) -> None:
        """The scale applies to the whole residual stream, so this block adds its own output."""
        x = self.attention.forward(self.attention_norm.add_and_forward(residual, x, context), context)
        x = self.mlp.inner.forward(self.mlp_norm.add_and_forward(residual, x, context), context)
        x = self.mlp.norm.of_output(self.experts.add_to(x, residual, context) if self.experts else x, context)
        if self.per_layer:
            context.ops.add(residual, x)
            x = self.per_layer.forward(residual, context)
        context.ops.add(residual, x, self.scale.values(context))


def build(config: Config) -> Architecture:
    return _build(config, (config.section("text_config") or config).with_defaults(_DEFAULTS), Gemma4Tower)


def build_unified(config: Config) -> Architecture:
    """The 12B class, whose decoder is the dense one."""
    text = (config.section("text_config") or config).with_defaults(_UNIFIED_DEFAULTS)
    text = text.with_values(**{"use_bidirectional_attention": "vision"} | text.values)  # A null is a value.
    return _build(config, text.with_values(hidden_size_per_layer_input=0, enable_moe_block=False), UnifiedEmbedder)


def _build(config: Config, text: Config, tower: Callable[[Config, int], VisionTower]) -> Architecture:
    if text.values.get("use_bidirectional_attention") == "all":
        raise unsupported(text, "use_bidirectional_attention", "it is all, and only causal attention is supported")
    base = read_gemma(text)
    kinds = [*read_layer_types(text, base.layers, first_windowed=0, period=6)[:-1], FULL]
    attentions, first_shared = _attentions(text, base, kinds), _first_shared(text, kinds)
    widening = 2 if text.get("use_double_wide_mlp", bool, False) else 1
    per_layer = None
    if text.values["hidden_size_per_layer_input"]:
        sizes = text.size("vocab_size_per_layer_input", 262144), text.size("hidden_size_per_layer_input")
        per_layer = _PerLayerEmbeddings(base, *sizes)

    def block(layer: int, module: str) -> Block:
        width = base.mlp_size * (widening if layer >= first_shared else 1)
        own = _Block(
            module, base, attentions[layer], SwiGLU(f"{module}.mlp", base.hidden_size, width, gating=GELU_TANH)
        )
        if text.get("enable_moe_block", bool, False):
            own.experts = _ExpertsBesideMLP(module, text, base)
        if per_layer:
            inner = _PerLayerInput(module, base.hidden_size, per_layer.size, layer)
            own.per_layer = NormedOutput(inner, base.norm(f"{module}.post_per_layer_input_norm"))
        return own

    shared = {attention.kv_cache for attention in attentions[first_shared:]}
    first_joined = next((layer for layer, each in enumerate(attentions) if each.kv_cache in shared), base.layers - 1)
    decoder = replace(gemma_decoder(text, base, block), side_input=per_layer, joined_layers=base.layers - first_joined)
    idle = (rf"model\.layers\.{layer}\.self_attn\.[kv]_(proj|norm)\..*" for layer in range(first_shared, base.layers))
    architecture = Architecture(decoder, unused=dict.fromkeys(idle, "the layer uses another's keys and values"))
    if "text_config" not in config.values:
        return architecture
    alone = text_alone(architecture, config, _TOWERS)
    if not config.section("vision_config"):
        return alone

    def add_tower(decoder: Decoder) -> tuple[Decoder, VisionTower]:
        own = tower(config.section("vision_config"), base.hidden_size)
        if per_layer:
            per_layer.table.stand_in = text.get("pad_token_id", int, 0)
            if not 0 <= per_layer.table.stand_in < per_layer.table.vocab_size:
                raise text.wrong("pad_token_id", "an image takes its per-layer embeddings, and it has none")
        for attention, kind in zip(attentions, kinds, strict=True):
            attention.sees_whole_images = kind == SLIDING and text.values.get("use_bidirectional_attention") == "vision"
        return decoder, own

    whole = with_images(alone, add_tower, UNIFIED_PREFIXES, {_AUDIO: "audio is not served"})
    return replace(whole, notice=_NO_AUDIO) if whole.tower and config.section("audio_config") else whole


def _first_shared(text: Config, kinds: list[str]) -> int:
    first = len(kinds) - text.get("num_kv_shared_layers", int, 0)
    if not 0 < first <= len(kinds) or set(kinds[:first]) != set(kinds):
        raise text.wrong("num_kv_shared_layers", "it must leave a layer of each kind, whose keys and values are shared")
    return first


def _attentions(text: Config, base: DecoderConfig, kinds: list[str]) -> list[Attention]:
    bias, hidden, first_shared = text.get("attention_bias", bool, False), base.hidden_size, _first_shared(text, kinds)
    latest: dict[str, Attention] = {}  # Of each kind, among those with their own keys and values.

    @functools.cache
    def rotary(kind: str, size: int) -> RotaryEmbedding:
        own = text.with_values(rope_parameters=text.section("rope_parameters").section(kind).values, rope_scaling=None)
        return RotaryEmbedding(read_rotary(own, size, base.rotary.max_length))

    def attention(layer: int, kind: str) -> Attention:
        module, heads = f"model.layers.{layer}.self_attn", _read_heads(text, base.heads, layer, kind)
        (q_norm, k_norm), source = (
            replace(base, heads=heads).head_norms(module),
            latest[kind] if layer >= first_shared else None,
        )
        if source and source.heads != heads:
            raise text.wrong("per_layer_config", f"layer {layer} has other heads than the one whose keys it shares")
        # With keys as values, both come from k_proj, and differ by their norms and the rotation.
        values = "k_proj" if kind == FULL and text.get("attention_k_eq_v", bool, False) else "v_proj"
        outputs = [("q_proj", heads.query_dim), *([] if source else [("k_proj", heads.kv_dim), (values, heads.kv_dim)])]
        return Attention(
            Linear([(f"{module}.{name}", dim) for name, dim in outputs], Replicated(hidden), bias=bias),
            output_projection(module, hidden, heads, bias),
            heads,
            rotary(kind, heads.size),
            window=read_window(text) if kind == SLIDING else 0,
            scale=1.0,
            head_norms=(q_norm, None if source else k_norm),
            norms_values=True,
            shared_cache=source.kv_cache if source else None,
        )

    attentions = []
    for layer, kind in enumerate(kinds):
        attentions.append(attention(layer, kind))
        if layer < first_shared:
            latest[kind] = attentions[-1]
    return attentions


def _read_heads(text: Config, usual: Heads, layer: int, kind: str) -> Heads:
    """Checkpoints as published have keys for the full layers. transformers 5 saves `per_layer_config` instead."""
    if "per_layer_config" in text.values:
        layers = text.section("per_layer_config")
        own = layers.section(next((key for key in layers.values if key.lstrip("0") == str(layer).lstrip("0")), ""))
        if others := own.values.keys() - {"head_dim", "num_key_value_heads"}:
            raise unsupported(own, min(others), "only the heads may differ between layers")
        keys, defaults = ("num_key_value_heads", "head_dim"), (usual.kv, usual.size)
    elif kind == FULL:
        own = text if text.get("attention_k_eq_v", bool, False) else text.with_values(num_global_key_value_heads=None)
        keys, defaults = ("num_global_key_value_heads", "global_head_dim"), (usual.kv, 512)
    else:
        return usual
    heads = Heads(usual.queries, *map(own.size, keys, defaults))
    if heads.queries % heads.kv:
        raise own.wrong(keys[0], f"it is {heads.kv}, which does not divide the {heads.queries} heads")
    return heads
