"""Images in prompts: decoding, each family's resizing and slicing, and the tokens that stand for them."""

import importlib
import json
from typing import Any

from ...common.errors import Diagnosis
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
}
# These are also of use without images, so they serve text if their tokenizer or their image processor does not suit.
_OPTIONAL_FAMILIES = {
    "Gemma3ForConditionalGeneration": "gemma3",
    "Gemma4ForConditionalGeneration": "gemma4",
    "Gemma4UnifiedForConditionalGeneration": "gemma4",
    "Mistral3ForConditionalGeneration": "mistral3",
    "Qwen2_5_VLForConditionalGeneration": "qwen_vl",
    "Qwen3VLForConditionalGeneration": "qwen_vl",
    "Qwen3VLMoeForConditionalGeneration": "qwen_vl",
    "Qwen3_5ForConditionalGeneration": "qwen_vl",
    "Qwen3_5MoeForConditionalGeneration": "qwen_vl",
}


def load_images(source: ModelSource, tokenizer: Any, settings: TokenizerSettings) -> ImageSupport:
    """`source` has the model's config. If the image processor has a chat template, the tokenizer gets it."""
    config = _read_config(source, settings.hf_overrides)
    names, modules = config.get("architectures"), _FAMILIES | _OPTIONAL_FAMILIES
    name = next((name for name in modules if isinstance(names, list) and name in names), "")
    try:
        support = _load_family(modules.get(name), source, config, tokenizer, settings)
    except Diagnosis as fault:
        if name not in _OPTIONAL_FAMILIES or settings.mm_processor_kwargs:
            raise
        notice = f"Only text is served: {fault.message.error}, because {fault.message.because}."
        support = ImageSupport(None, notice="" if settings.language_model_only else notice)
    if hasattr(tokenizer, "chat_template") and not settings.chat_template:
        _take_processors_template(source, tokenizer, replaces=bool(support.family))
    return support


def _take_processors_template(source: ModelSource, tokenizer: Any, replaces: bool) -> None:
    """An image model may have its only template in this file, or the only one that knows of images."""
    if not tokenizer.chat_template or (replaces and not source.open("chat_template.jinja")):
        template = (source.read_json("chat_template.json") or {}).get("chat_template")
        tokenizer.chat_template = template if isinstance(template, str) else tokenizer.chat_template


def _load_family(
    module: str | None, source: ModelSource, config: dict[str, Any], tokenizer: Any, settings: TokenizerSettings
) -> ImageSupport:
    options = Options(source, config, overrides := json.loads(settings.mm_processor_kwargs or "{}"))
    if not (family := module and importlib.import_module(f"{__name__}.{module}").load(options, tokenizer)):
        if overrides:
            raise bad_flag(f"{source.name} takes no images", "leave it out")
        return NO_IMAGES
    options.refuse_unread()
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
