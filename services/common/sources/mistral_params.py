"""What the tokenizer and the worker must read alike in Mistral's params.json."""

from typing import Any


def merged_patches(vision_encoder: dict[str, Any]) -> int | None:
    """The side of the square of patches that makes a token. None stands for a projector that we lack."""
    if (side := vision_encoder.get("spatial_merge_size")) in (None, 1):
        return 1
    is_known = vision_encoder.get("mm_projector_id") == "patch_merge" and type(side) is int and side > 1
    return side if is_known and vision_encoder.get("add_pre_mm_projector_layer_norm") else None
