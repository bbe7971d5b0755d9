"""Mistral Small 3.1 and later, and Ministral 3: Pixtral's tower, with each square of patches merged into a token."""

from collections.abc import Mapping

from ...backends.ops import Activations
from ...checkpoint.config import Config
from ...checkpoint.unsupported import unsupported
from ...layers.base import Context, Sublayer
from ...layers.linear import unquantized_linear
from ...layers.norms import RMSNorm
from ...layers.vision import TowerSizes
from ..architecture import Architecture
from ..tower_config import tower_defaults
from . import pixtral
from .text_config import TEXT_MODELS

_DEFAULTS = {"vision_feature_layer": -1, "multimodal_projector_bias": False}


class _PatchMerger(Sublayer):
    def __init__(self, sizes: TowerSizes, side: int, eps: float, projector: Sublayer) -> None:
        self.norm = RMSNorm("multi_modal_projector.norm", sizes.width, eps)
        module = "multi_modal_projector.patch_merger.merging_layer"
        self.merging = unquantized_linear(module, sizes.width, sizes.width * side**2, bias=False)
        self.projector, self._side = projector, side

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        return {"merged patches": self._side}

    def forward(self, x: Activations, context: Context) -> Activations:
        """A token's row goes feature by feature, and within each, over its square of patches."""
        runner, (high, wide), side = context.batch.runner, context.batch.grid, self._side
        patches = runner.as_array(self.norm.forward(x, context)).reshape(high // side, side, wide // side, side, -1)
        squares = patches.swapaxes(1, 2).reshape(high * wide // side**2, side**2, -1)
        merged = self.merging.forward(runner.as_activations(squares.swapaxes(1, 2).reshape(len(squares), -1)), context)
        return self.projector.forward(merged, context)


def build(config: Config) -> Architecture:
    config, text = (
        config.with_defaults(_DEFAULTS),
        config.section("text_config").with_defaults({"model_type": "mistral"}),
    )
    vision = config.section("vision_config").with_defaults(tower_defaults(1024, 4096, 24, 16, 1024, 16))
    if text.get("model_type", str) not in TEXT_MODELS:
        raise unsupported(text, "model_type", f"the supported ones are {', '.join(TEXT_MODELS)}")
    if vision.get("model_type", str, "pixtral") != "pixtral":
        raise unsupported(vision, "model_type", "only pixtral is supported")
    if isinstance(config.values["vision_feature_layer"], list):
        raise unsupported(config, "vision_feature_layer", "only one layer's features are supported")
    side, eps = (
        config.size("spatial_merge_size", 2),
        text.positive("rms_norm_eps", 1e-6 if text.values["model_type"] == "mistral" else 1e-5),
    )

    def projector(sizes: TowerSizes) -> Sublayer:
        return _PatchMerger(sizes, side, eps, pixtral.mlp_projector(config, sizes))

    return pixtral.with_tower(config, text, vision, projector, merged=side)
