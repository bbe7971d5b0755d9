from dataclasses import replace

from ..vision.idefics3 import Idefics3Tower
from .architecture import Architecture
from .config import Config
from .text_part import describe_text
from .towers import read_tower, tower_defaults


def describe(config: Config) -> Architecture:
    text = describe_text(config.with_defaults({"text_config": {"rms_norm_eps": 1e-5}}).section("text_config"))
    vision = config.section("vision_config").with_defaults(tower_defaults(1152, 3072, 12, 16, 224, 32))
    tower = Idefics3Tower(
        **read_tower(vision, text.hidden_size, "gelu_pytorch_tanh"),
        norm_eps=vision.positive("layer_norm_eps", 1e-6),
        square=config.size("scale_factor", 2),
    )
    if tower.side % tower.square:
        raise config.wrong("scale_factor", f"it is {tower.square}, and a slice is {tower.side} patches wide")
    return replace(
        text,
        name="Idefics3ForConditionalGeneration",
        tied_embeddings=config.get("tie_word_embeddings", bool, False),
        tower=tower,
        prefixes=(("model.text_model.", "model."),),
    )
