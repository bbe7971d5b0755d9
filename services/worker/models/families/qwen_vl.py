"""Qwen2.5-VL and Qwen3-VL: Qwen's decoders with M-RoPE, which gives an image's tokens a row and a column.

Qwen3-VL also adds features from within the tower to the outputs of its first layers, which it calls DeepStack.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ...backends.ops import Activations
from ...checkpoint.config import Config
from ...checkpoint.headers import StoredTensor
from ...checkpoint.names import transposed
from ...layers.base import Context
from ...layers.block import Block
from ...layers.decoder import Decoder, SideInput
from ...layers.experts import MixtureOfExperts
from ...layers.rotary import RotaryAxes, RotaryEmbedding
from ...layers.vision import VisionTower
from ..architecture import Architecture, text_alone, with_images
from . import qwen
from .qwen_vision import Qwen3Tower, Qwen25Tower

_QWEN2_5 = {
    "vocab_size": 152064,
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "max_window_layers": 80,
}
_QWEN3 = {"max_position_embeddings": 128000, "rope_theta": 5e5}
_QWEN3_MOE = _QWEN3 | {
    "intermediate_size": 5632,
    "num_attention_heads": 16,
    "moe_intermediate_size": 1408,
    "num_experts": 60,
    "num_experts_per_tok": 4,
}


class _DeepStack(SideInput):
    """The columns of the step's features that follow the embeddings. Only the first rank has their values."""

    def __init__(self, hidden_size: int, blocks: int) -> None:
        self._hidden_size, self.blocks, self.width = hidden_size, blocks, blocks * hidden_size

    def forward(self, x: Activations, context: Context) -> Activations:
        rows = context.ops.feature_columns(context.batch, self._hidden_size, self.width)
        if ranks := context.tensor_parallel:
            ranks.all_reduce(rows, is_exact=True)
        return rows


class _DeepStackBlock(Block):
    def __init__(self, block: Block, first_column: int) -> None:
        super().__init__(block.attention_norm, block.attention, block.mlp_norm, block.mlp)
        self._first_column = first_column

    def forward(self, residual: Activations, x: Activations | None, context: Context) -> Activations | None:
        x = super().forward(residual, x, context)
        context.ops.add_columns(residual, context.side_input, self._first_column)
        return x


class _Experts(MixtureOfExperts):
    """As published, its stacks are [experts, inputs, outputs]. Only their shapes tell that from the usual order."""

    def split_expert(self, own: StoredTensor, ending: str, count: int) -> list[StoredTensor]:
        growth = (count * self._inner.size - self._hidden_size) * (1 if count > 1 else -1)  # Outputs less inputs.
        is_transposed = len(own.shape) == 2 and (own.shape[0] - own.shape[1]) * growth < 0
        return super().split_expert(transposed(own) if is_transposed else own, ending, count)


def build_qwen2_5(config: Config) -> Architecture:
    """Published checkpoints have the decoder's keys at the top, and call the default rotary positions `mrope`."""
    text = (config.section("text_config") or config).with_defaults(_QWEN2_5)
    text = text.with_values(**{"num_key_value_heads": 8} | text.values)
    if (rope := _rope(text).values).get("rope_type", rope.get("type")) == "mrope":
        text = text.with_values(rope_scaling=rope | {"rope_type": "default"})

    def add_tower(decoder: Decoder) -> tuple[Decoder, VisionTower]:
        tower = Qwen25Tower(config.section("vision_config"), decoder.embedding.hidden_size)
        _use_mrope(decoder, text, [16, 24, 24], _in_sections)
        return decoder, tower

    return with_images(text_alone(qwen.build_qwen2(text), config, "visual"), add_tower)


def build_qwen3(config: Config) -> Architecture:
    text = config.section("text_config").with_defaults(_QWEN3).with_values(use_sliding_window=False)
    return _with_deepstack(qwen.build_qwen3(_tied_as(config, text)), config)


def build_qwen3_moe(config: Config) -> Architecture:
    text = config.section("text_config").with_defaults(_QWEN3_MOE)
    text = text.with_values(
        **{"num_key_value_heads": 16} | text.values | {"use_sliding_window": False, "norm_topk_prob": True}
    )
    return _with_deepstack(qwen.build_qwen3_moe(_tied_as(config, text), _Experts), config)


def with_qwen3_tower(
    text: Architecture, config: Config, sections: list[int], deepstack: Sequence[int] = ()
) -> Architecture:
    """`text` comes from `text_alone`, and `sections` is the family's default `mrope_section`."""

    def add_tower(decoder: Decoder) -> tuple[Decoder, VisionTower]:
        size, blocks = decoder.embedding.hidden_size, list(decoder.blocks)
        tower = Qwen3Tower(config.section("vision_config"), size, deepstack)
        _use_mrope(decoder, config.section("text_config"), sections, _interleaved)
        if not (deep := [_DeepStackBlock(block, layer * size) for layer, block in enumerate(blocks[: len(deepstack)])]):
            return decoder, tower
        return replace(decoder, blocks=[*deep, *blocks[len(deep) :]], side_input=_DeepStack(size, len(deep))), tower

    return with_images(text, add_tower)


def _with_deepstack(text: Architecture, config: Config) -> Architecture:
    deepstack = config.section("vision_config").get("deepstack_visual_indexes", list[int], [8, 16, 24])
    return with_qwen3_tower(text_alone(text, config, "visual"), config, [24, 20, 20], deepstack)


def _tied_as(config: Config, text: Config) -> Config:
    """transformers goes by the outer config, and saves a true in the inner one of an untied model with experts."""
    return text.with_values(
        tie_word_embeddings=config.values.get("tie_word_embeddings", text.values.get("tie_word_embeddings"))
    )


def _rope(text: Config) -> Config:
    return text.section("rope_scaling") or text.section("rope_parameters")


def _use_mrope(decoder: Decoder, text: Config, default: list[int], axes: Callable[[list[int], int], list[int]]) -> None:
    sections = _rope(text).get("mrope_section", list[int], default)
    for rotary in (each for each in decoder.stage().walk() if isinstance(each, RotaryEmbedding)):
        pairs = rotary.size // 2
        if len(sections) != 3 or min(sections) < 0 or not (of_pairs := axes(sections, pairs)):
            raise _rope(text).wrong("mrope_section", f"it must share {pairs} pairs among time, rows and columns")
        rotary.axes = RotaryAxes(of_pairs)


def _in_sections(sections: list[int], pairs: int) -> list[int]:
    """Empty if they do not add up."""
    return [axis for axis, count in enumerate(sections) for _ in range(count)] if sum(sections) == pairs else []


def _interleaved(sections: list[int], pairs: int) -> list[int]:
    """The axes take turns, and time gets the turns of one that has had its share."""
    return [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(pairs)]
