"""The decoder that an image model's `text_config` describes."""

from ....common.errors import quoted
from ...checkpoint.config import TRY_TEXT_ALONE, Config
from ...layers.decoder import Decoder
from . import llama, mistral, qwen

TEXT_MODELS = {
    "llama": llama.build,
    "ministral3": mistral.build_ministral3,
    "mistral": mistral.build,
    "mixtral": mistral.build_mixtral,
    "qwen2": qwen.build_qwen2,
    "qwen3": qwen.build_qwen3,
}


def build_text_decoder(text: Config) -> Decoder:
    """As in transformers, `model_type` says which it is."""
    if (kind := text.get("model_type", str, "llama")) not in TEXT_MODELS:
        because = f"it is {quoted(kind)}, and the supported ones are {', '.join(TEXT_MODELS)}"
        raise text.wrong("model_type", because, TRY_TEXT_ALONE)
    return TEXT_MODELS[kind](text).decoder
