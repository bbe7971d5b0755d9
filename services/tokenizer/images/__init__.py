"""Images in prompts: decoding, each family's resizing and slicing, and the tokens that stand for them."""

import importlib
import json
from typing import Any

from ...common.settings.tokenizer import TokenizerSettings
from ...common.sources import ModelSource
from ...common.sources.mistral_params import merged_patches
from .options import Options, bad_flag
from .prompt import ImageSupport, PromptImages

__all__ = ["NO_IMAGES", "ImageSupport", "PromptImages", "load_images"]

NO_IMAGES = ImageSupport(None)
_USUAL_LIMIT = 32

# For each architecture, the module whose `load` gives its `Family`. Pillow is imported only with one of them.
_FAMILIES = {
    "Idefics3ForConditionalGeneration": "idefics3",
    "LlavaForConditionalGeneration": "pixtral",
    "MiniCPMV": "minicpmv",
    "Mistral3ForConditionalGeneration": "mistral3",
}


def load_images(source: ModelSource, tokenizer: Any, settings: TokenizerSettings) -> ImageSupport:
    """`source` has the model's config. If the image processor has a chat template, the tokenizer gets it."""
    config, overrides = _read_config(source, settings.hf_overrides), json.loads(settings.mm_processor_kwargs or "{}")
    names = config.get("architectures")
    name = next((name for name in _FAMILIES if isinstance(names, list) and name in names), None)
    family = None
    if name:
        options = Options(source, config, overrides)
        if family := importlib.import_module(f"{__name__}.{_FAMILIES[name]}").load(options, tokenizer):
            options.refuse_unread()
    if family is None:
        if overrides:
            raise bad_flag(f"{source.name} takes no images", "leave it out")
        return NO_IMAGES
    if hasattr(tokenizer, "chat_template") and not (settings.chat_template or source.open("chat_template.jinja")):
        template = (source.read_json("chat_template.json") or {}).get("chat_template")
        tokenizer.chat_template = template if isinstance(template, str) else tokenizer.chat_template
    limits = dict(pair.split("=") for pair in (settings.limit_mm_per_prompt or "").split(",") if pair)
    limit = 0 if settings.language_model_only else int(limits.get("image", _USUAL_LIMIT))
    return ImageSupport(family, family.find_ids(tokenizer), limit)


def _read_config(source: ModelSource, overrides: str | None) -> dict[str, Any]:
    if (config := source.read_config("config.json", overrides)) is not None:
        return config
    vision = (source.read_config("params.json", overrides) or {}).get("vision_encoder")
    if not vision or not isinstance(vision, dict) or (merged := merged_patches(vision)) is None:
        return {}
    name = "Mistral3ForConditionalGeneration" if merged > 1 else "LlavaForConditionalGeneration"
    return {"architectures": [name], "vision_config": vision | {"model_type": "pixtral"}, "spatial_merge_size": merged}
