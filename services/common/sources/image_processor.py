"""The settings that a model's files give its image processor."""

from typing import Any

from .base import ModelSource


def read_image_processor(source: ModelSource) -> dict[str, Any]:
    """transformers 5 saves them in processor_config.json, and older versions in a file of their own."""
    nested = (source.read_json("processor_config.json") or {}).get("image_processor")
    return nested if isinstance(nested, dict) else source.read_json("preprocessor_config.json") or {}


def pixel_bounds(settings: dict[str, Any]) -> dict[str, Any]:
    """Qwen's `min_pixels` and `max_pixels`, where given. They win over `size`, which holds the same two areas."""
    size = settings["size"] if isinstance(settings.get("size"), dict) else {}
    bounds = {}
    for key, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge")):
        if given := [value for value in (settings.get(key), size.get(edge), size.get(key)) if value is not None]:
            bounds[key] = given[0]
    return bounds
