"""Pixtral, which transformers calls Llava. Its tower has rotary positions in two dimensions."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ....common.errors import quoted
from ...backends.ops import Activations
from ...checkpoint.config import TRY_TEXT_ALONE, Config
from ...layers.base import Context, Sublayer
from ...layers.block import Block
from ...layers.linear import unquantized_linear
from ...layers.mlp import MLP
from ...layers.norms import RMSNorm
from ...layers.vision import BidirectionalAttention, Grid, TowerSizes, VisionTower, rotate_in_place
from ..architecture import NESTED_DECODER, Architecture, nested
from ..tower_config import read_activation, read_tower, tower_defaults
from .text_config import build_text_decoder

_NORM_EPS = 1e-5
_PREFIXES = (
    *NESTED_DECODER,
    ("model.vision_tower.", "vision_tower."),
    ("model.multi_modal_projector.", "multi_modal_projector."),
)


class _Attention(BidirectionalAttention):
    def project(self, x: Activations, context: Context) -> Activations:
        qkv = super().project(x, context)
        rotate_in_place(context.batch.runner.as_array(qkv)[:, : 2 * self.width], *context.batch.rotary)
        return qkv


class _Tower(VisionTower):
    def __init__(self, sizes: TowerSizes, theta: float, projector: Sublayer) -> None:
        self.sizes, self._theta, patch = sizes, theta, sizes.patch_size
        self.patches = unquantized_linear("vision_tower.patch_conv", sizes.width, 3, patch, patch, bias=False)
        self.norm = RMSNorm("vision_tower.ln_pre", sizes.width, _NORM_EPS)
        self.blocks = [_block(f"vision_tower.transformer.layers.{layer}", sizes) for layer in range(sizes.layers)]
        self.projector = projector

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        return {**super().fingerprint_terms(max_model_len), "rotary": self._theta}

    def forward(self, x: Activations, context: Context) -> Activations:
        batch = context.batch
        context = replace(context, batch=batch._replace(rotary=[*map(batch.runner.upload, self._angles(batch.grid))]))
        residual, x = self.norm.forward(self.patches.forward(x, context), context), None
        for block in self.blocks:
            x = block.forward(residual, x, context)
        if x is not None:
            context.ops.add(residual, x)
        return self.projector.forward(residual, context)

    def _angles(self, grid: Grid) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """For `rotate_in_place`. A patch's row takes the even frequencies, and its column the odd."""
        pairs = self.sizes.width // self.sizes.heads // 2
        frequencies = self._theta ** (-np.arange(pairs) / pairs)
        rows, columns = np.indices(grid).reshape(2, -1)
        angles = np.hstack([np.outer(rows, frequencies[::2]), np.outer(columns, frequencies[1::2])])[:, None, None]
        return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


def _block(module: str, sizes: TowerSizes) -> Block:
    width, inner, mlp = sizes.width, sizes.mlp_size, f"{module}.feed_forward"
    gate, up = (unquantized_linear(f"{mlp}.{name}", inner, width, bias=False) for name in ("gate_proj", "up_proj"))
    return Block(
        RMSNorm(f"{module}.attention_norm", width, _NORM_EPS),
        _Attention(f"{module}.attention", "o_proj", width, sizes.heads, bias=False),
        RMSNorm(f"{module}.ffn_norm", width, _NORM_EPS),
        MLP(up, unquantized_linear(f"{mlp}.down_proj", width, inner, bias=False), sizes.activation, gate),
    )


def mlp_projector(config: Config, sizes: TowerSizes) -> MLP:
    bias = config.get("multimodal_projector_bias", bool, True)
    return MLP(
        unquantized_linear("multi_modal_projector.linear_1", sizes.outputs, sizes.width, bias=bias),
        unquantized_linear("multi_modal_projector.linear_2", sizes.outputs, sizes.outputs, bias=bias),
        read_activation(config, "projector_hidden_act", "gelu"),
    )


def build(config: Config) -> Architecture:
    vision = config.section("vision_config").with_defaults(tower_defaults(1024, 4096, 24, 16, 1024, 16))
    if (kind := vision.get("model_type", str, "clip_vision_model")) != "pixtral":
        because = f"it is {quoted(kind)}, and of Llava's towers only pixtral is supported"
        raise vision.wrong("model_type", because, TRY_TEXT_ALONE)
    if config.get("vision_feature_select_strategy", str, "default") != "full":
        raise config.wrong("vision_feature_select_strategy", "it must be full: Pixtral has no class token to drop")
    return with_tower(config, config.section("text_config"), vision, lambda sizes: mlp_projector(config, sizes))


def with_tower(
    config: Config, text_config: Config, vision: Config, projector: Callable[[TowerSizes], Sublayer], merged: int = 1
) -> Architecture:
    text = build_text_decoder(text_config)
    sizes = read_tower(vision, text.embedding.hidden_size, "gelu")
    if sizes.width // sizes.heads % 4:
        raise vision.wrong("num_attention_heads", "rotary positions in two dimensions need heads of a multiple of 4")
    stored, taken = sizes.layers, config.get("vision_feature_layer", int, -2)
    if not -stored - 1 <= taken <= stored:
        raise config.wrong("vision_feature_layer", f"it is {taken}, and the tower has {stored} layers")
    sizes = replace(sizes, layers=taken % (stored + 1), merged=merged)
    theta = vision.section("rope_parameters").positive("rope_theta", vision.positive("rope_theta", 10000.0))
    later = (rf"vision_tower\.transformer\.layers\.{layer}\..*" for layer in range(sizes.layers, stored))
    return Architecture(
        nested(text, config),
        _Tower(sizes, theta, projector(sizes)),
        _PREFIXES,
        unused=dict.fromkeys(later, "its output is not used"),
    )
