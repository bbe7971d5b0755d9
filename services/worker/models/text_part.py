"""The decoder within an image model's config."""

from ...common.errors import quoted
from . import llama, mistral, qwen
from .architecture import Architecture
from .config import TRY_TEXT_ALONE, Config

_BY_TYPE = {
    "llama": llama.describe,
    "mistral": mistral.describe,
    "mixtral": mistral.describe_mixtral,
    "qwen2": qwen.describe_qwen2,
    "qwen3": qwen.describe_qwen3,
}


def describe_text(text: Config) -> Architecture:
    """As in transformers, `model_type` says which it is."""
    if (kind := text.get("model_type", str, "llama")) not in _BY_TYPE:
        because = f"it is {quoted(kind)}, and the supported ones are {', '.join(_BY_TYPE)}"
        raise text.wrong("model_type", because, TRY_TEXT_ALONE)
    return _BY_TYPE[kind](text)
