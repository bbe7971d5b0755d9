"""Gemma 3's vision tower: SigLIP on a square of one size, with the mean of each square of patches as a token."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ...backends.ops import Activations
from ...checkpoint.config import Config
from ...checkpoint.headers import StoredTensor
from ...checkpoint.names import Rename, transposed
from ...checkpoint.unsupported import unsupported
from ...layers.base import Context
from ...layers.linear import unquantized_linear
from ...layers.norms import RMSNorm
from ...layers.siglip import Siglip
from ...layers.vision import Grid, VisionTower, mean_of_squares
from ..tower_config import read_tower, tower_defaults

_PROJECTOR = "multi_modal_projector"
# transformers 5 leaves out the middle module.
PREFIXES = (("vision_tower.vision_model.", "vision_tower."),)


class _SquareSiglip(Siglip):
    def places_along(self, count: int) -> NDArray[np.intp]:
        return np.arange(count)


class Gemma3Tower(VisionTower):
    def __init__(self, config: Config, hidden_size: int) -> None:
        vision = config.section("vision_config").with_defaults(tower_defaults(768, 3072, 12, 12, 224, 16))
        sizes, eps = read_tower(vision, hidden_size, "gelu_pytorch_tanh"), vision.positive("layer_norm_eps", 1e-6)
        across = math.isqrt(tokens := config.size("mm_tokens_per_image", 256))
        if across**2 != tokens or sizes.side % across:
            raise unsupported(
                config, "mm_tokens_per_image", f"its root must divide the {sizes.side} patches of an edge"
            )
        self.sizes, self.most_tokens = replace(sizes, merged=sizes.side // across), tokens
        self.siglip = _SquareSiglip("vision_tower", sizes, eps)
        self.norm = RMSNorm(f"{_PROJECTOR}.mm_soft_emb_norm", sizes.width, eps, offset=1.0)
        self.projection = unquantized_linear(f"{_PROJECTOR}.mm_input_projection", hidden_size, sizes.width, bias=False)

    def renames(self) -> Mapping[str, Rename]:
        return {_PROJECTOR: self._as_linear}

    def takes(self, grid: Grid) -> bool:
        return grid.high == grid.wide == self.sizes.side

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        return {**super().fingerprint_terms(max_model_len), "merged patches": self.sizes.merged}

    def forward(self, x: Activations, context: Context) -> Activations:
        means = mean_of_squares(self.siglip.forward(x, context), self.sizes.merged, context)
        return self.projection.forward(self.norm.forward(context.batch.runner.as_activations(means), context), context)

    def _as_linear(self, suffix: str, tensor: StoredTensor) -> list[tuple[str, StoredTensor]]:
        """The projection is a bare parameter, stored as [inputs, outputs]."""
        if suffix == "mm_input_projection_weight":
            return [(self.projection.name, transposed(tensor))]
        return [(f"{_PROJECTOR}.{suffix}", tensor)]
