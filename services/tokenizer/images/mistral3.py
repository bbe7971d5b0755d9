"""Mistral 3: Pixtral's images, with a token for each square of patches."""

from typing import Any

from .family import Family
from .options import Options
from .pixtral import with_merged_patches


def load(options: Options, tokenizer: Any) -> Family | None:
    """Returns None if its vision tower is not Pixtral's."""
    if options.of_model("vision_config.model_type", "pixtral") != "pixtral":
        return None
    return with_merged_patches(options, tokenizer, options.of_model("spatial_merge_size", 2))
