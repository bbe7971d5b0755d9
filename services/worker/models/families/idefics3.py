"""Idefics3 and SmolVLM: SigLIP, and a pixel shuffle that makes one row of each square of patches."""

from dataclasses import replace

from ...backends.ops import Activations
from ...checkpoint.config import Config
from ...layers.base import Context
from ...layers.linear import unquantized_linear
from ...layers.siglip import Siglip
from ...layers.vision import Grid, TowerSizes, VisionTower
from ..architecture import Architecture
from ..tower_config import read_tower, tower_defaults
from .text_config import build_text_decoder

_PROJECTOR = "model.connector.modality_projection.proj"


class _Tower(VisionTower):
    def __init__(self, sizes: TowerSizes, eps: float, square: int) -> None:
        self.sizes, self._square = sizes, square
        self.siglip = Siglip("model.vision_model", sizes, eps)
        self.projector = unquantized_linear(_PROJECTOR, sizes.outputs, sizes.width * square**2, bias=False)

    def takes(self, grid: Grid) -> bool:
        return super().takes(grid) and not (grid.high % self._square or grid.wide % self._square)

    def forward(self, x: Activations, context: Context) -> Activations:
        runner, grid, square = context.batch.runner, context.batch.grid, self._square
        high, wide = grid.high // square, grid.wide // square
        squares = runner.as_array(self.siglip.forward(x, context)).reshape(high, square, wide, -1).swapaxes(1, 2)
        return self.projector.forward(runner.as_activations(squares.reshape(high * wide, -1)), context)


def build(config: Config) -> Architecture:
    text = build_text_decoder(config.with_defaults({"text_config": {"rms_norm_eps": 1e-5}}).section("text_config"))
    vision = config.section("vision_config").with_defaults(tower_defaults(1152, 3072, 12, 16, 224, 32))
    sizes, square = read_tower(vision, text.embedding.hidden_size, "gelu_pytorch_tanh"), config.size("scale_factor", 2)
    if sizes.side % square:
        raise config.wrong("scale_factor", f"it is {square}, and a slice is {sizes.side} patches wide")
    return Architecture(
        replace(text, is_tied=config.get("tie_word_embeddings", bool, False)),
        _Tower(sizes, vision.positive("layer_norm_eps", 1e-6), square),
        prefixes=(("model.text_model.", "model."),),
    )
