from dataclasses import replace

from ...common.errors import quoted
from ..vision.pixtral import PixtralTower
from .architecture import Architecture
from .config import TRY_TEXT_ALONE, Config
from .text_part import describe_text
from .towers import read_activation, read_tower, tower_defaults

# Checkpoints as published, and as transformers 5 holds them.
_PREFIXES = (
    ("language_model.", ""),
    ("model.language_model.", "model."),
    ("model.vision_tower.", "vision_tower."),
    ("model.multi_modal_projector.", "multi_modal_projector."),
)


def describe(config: Config) -> Architecture:
    """transformers calls it Llava, as it does models with other towers."""
    vision = config.section("vision_config").with_defaults(tower_defaults(1024, 4096, 24, 16, 1024, 16))
    if (kind := vision.get("model_type", str, "clip_vision_model")) != "pixtral":
        because = f"it is {quoted(kind)}, and of Llava's towers only pixtral is supported"
        raise vision.wrong("model_type", because, TRY_TEXT_ALONE)
    if config.get("vision_feature_select_strategy", str, "default") != "full":
        raise config.wrong("vision_feature_select_strategy", "it must be full: Pixtral has no class token to drop")
    text = describe_text(config.section("text_config"))
    shape = read_tower(vision, text.hidden_size, "gelu")
    if shape["width"] // shape["heads"] % 4:
        raise vision.wrong("num_attention_heads", "rotary positions in two dimensions need heads of a multiple of 4")
    layers, taken = shape["layers"], config.get("vision_feature_layer", int, -2)
    if not -layers - 1 <= taken <= layers:
        raise config.wrong("vision_feature_layer", f"it is {taken}, and the tower has {layers} layers")
    shape["layers"] = taken % (layers + 1)
    tower = PixtralTower(
        **shape,
        theta=vision.section("rope_parameters").positive("rope_theta", vision.positive("rope_theta", 10000.0)),
        projector_activation=read_activation(config, "projector_hidden_act", "gelu"),
        projector_bias=config.get("multimodal_projector_bias", bool, True),
        unused_layers=layers - shape["layers"],
    )
    tied = text.tied_embeddings or config.get("tie_word_embeddings", bool, False)
    return replace(text, name="LlavaForConditionalGeneration", tied_embeddings=tied, tower=tower, prefixes=_PREFIXES)
