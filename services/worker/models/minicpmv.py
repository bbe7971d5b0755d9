from dataclasses import replace

from ...common.errors import quoted
from ..vision.minicpmv import HEAD_SIZE, MiniCpmvTower
from . import qwen
from .architecture import Architecture
from .config import Config
from .towers import read_tower, tower_defaults


def describe(config: Config) -> Architecture:
    """Other versions go by the same name, and have other decoders."""
    if str(version := config.values.get("version")) != "2.6":
        raise config.wrong("version", f"it is {quoted(version)}, and only 2.6 is supported", "serve MiniCPM-V 2.6")
    text = qwen.describe_qwen2(config)
    if text.hidden_size % HEAD_SIZE:
        raise config.wrong("hidden_size", f"it is {text.hidden_size}, and the resampler's heads are {HEAD_SIZE} wide")
    vision = config.section("vision_config").with_defaults(tower_defaults(768, 3072, 12, 12, 224, 16))
    drops = config.get("drop_vision_last_layer", bool, True)
    tower = MiniCpmvTower(
        **read_tower(vision, text.hidden_size, "gelu_pytorch_tanh"),
        norm_eps=vision.positive("layer_norm_eps", 1e-6),
        queries=config.size("query_num", 64),
        drops_a_layer=drops,
    )
    return replace(text, name="MiniCPMV", tower=replace(tower, layers=tower.layers - drops), prefixes=(("llm.", ""),))
