"""Gemma 3: norms before and after each sublayer, and windowed layers between full ones, each with its own RoPE."""

from collections.abc import Callable
from dataclasses import replace

from ....common.errors import quoted
from ...backends.gating import GELU_TANH
from ...checkpoint.config import Config
from ...checkpoint.unsupported import supported_factor, unsupported
from ...layers.attention import Attention
from ...layers.base import Sublayer
from ...layers.block import Block
from ...layers.decoder import Decoder
from ...layers.embedding import LogitsHead
from ...layers.mlp import SwiGLU
from ...layers.norms import NormedOutput, RMSNorm
from ...layers.rotary import RotaryEmbedding, read_rotary
from ...layers.vision import VisionTower
from ..architecture import Architecture, text_alone, with_images
from ..decoder_config import FULL, SLIDING, DecoderConfig, read_decoder, read_layer_types, read_window
from .gemma3_vision import PREFIXES, Gemma3Tower

DEFAULTS = {
    "vocab_size": 262208,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 131072,
    "tie_word_embeddings": True,
}


def build(config: Config) -> Architecture:
    text = (config.section("text_config") or config).with_defaults(DEFAULTS)
    for key in ("attn_logit_softcapping", "use_bidirectional_attention"):
        if text.values.get(key):
            raise unsupported(text, key, "no Gemma 3 that generates text has it, and it is not supported")
    base = replace(read_gemma(text), norm_offset=1.0)
    kinds = read_layer_types(text, base.layers, first_windowed=0, period=text.size("sliding_window_pattern", 6))
    windows, bias = {SLIDING: read_window(text, default=4096), FULL: 0}, text.get("attention_bias", bool, False)
    scale, rotaries = supported_factor(text, "query_pre_attn_scalar", 256.0) ** -0.5, _read_rotaries(text, base)

    def block(layer: int, module: str) -> Block:
        own, name = replace(base, rotary=rotaries[kinds[layer]]), f"{module}.self_attn"
        options = {"window": windows[kinds[layer]], "scale": scale, "head_norms": own.head_norms(name)}
        mlp = SwiGLU(f"{module}.mlp", base.hidden_size, base.mlp_size, gating=GELU_TANH)
        return Block(*between_norms(base, module, own.attention(name, bias, bias, **options), mlp))

    architecture = Architecture(replace(gemma_decoder(text, base, block), overflows_float16=True))
    if "text_config" not in config.values:
        return architecture

    def add_tower(decoder: Decoder) -> tuple[Decoder, VisionTower]:
        tower = Gemma3Tower(config, base.hidden_size)
        for attention in (each for each in decoder.stage().walk() if isinstance(each, Attention)):
            attention.sees_whole_images = True
        return decoder, tower

    alone = text_alone(architecture, config, "vision_tower|multi_modal_projector")
    return with_images(alone, add_tower, PREFIXES, {r"vision_tower\.head\..*": "its output is not used"})


def read_gemma(text: Config) -> DecoderConfig:
    """Its `rotary` is only good for the length of the context: each kind of layer has its own."""
    if (activation := text.get("hidden_activation", str, "gelu_pytorch_tanh")) not in ("gelu_pytorch_tanh", "gelu_new"):
        raise unsupported(
            text, "hidden_activation", f"it is {quoted(activation)}, and only gelu_pytorch_tanh is supported"
        )
    return read_decoder(text.with_values(hidden_act="silu", rope_scaling=None, rope_parameters=None), {})


def between_norms(
    base: DecoderConfig, module: str, attention: Sublayer, mlp: Sublayer
) -> tuple[RMSNorm, Sublayer, RMSNorm, Sublayer]:
    """The parts of a block."""
    before, after = base.norm(f"{module}.input_layernorm"), base.norm(f"{module}.post_attention_layernorm")
    before_mlp, after_mlp = (base.norm(f"{module}.{when}_feedforward_layernorm") for when in ("pre", "post"))
    return before, NormedOutput(attention, after), before_mlp, NormedOutput(mlp, after_mlp)


def gemma_decoder(text: Config, base: DecoderConfig, block: Callable[[int, str], Block]) -> Decoder:
    decoder = base.decoder(block, embedding_scale=base.hidden_size**0.5)
    decoder.embedding.rounds_scale = True
    if text.values.get("final_logit_softcapping") is not None and isinstance(decoder.head, LogitsHead):
        decoder.head.cap = supported_factor(text, "final_logit_softcapping", 0.0)
    return decoder


def _read_rotaries(text: Config, base: DecoderConfig) -> dict[str, RotaryEmbedding]:
    """Published checkpoints scale the full layers with `rope_scaling`. transformers 5 has a section for each kind."""
    thetas = {FULL: text.positive("rope_theta", 1e6), SLIDING: text.positive("rope_local_base_freq", 1e4)}

    def read(kind: str) -> RotaryEmbedding:
        scaling = text.section("rope_scaling").values if kind == FULL else {}
        options = text.section("rope_parameters").section(kind).values | scaling
        own = text.with_values(rope_parameters=options, rope_scaling=None, rope_theta=thetas[kind])
        return RotaryEmbedding(read_rotary(own, base.heads.size, base.rotary.max_length))

    return {kind: read(kind) for kind in thetas}
