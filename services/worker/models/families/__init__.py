"""The built-in model families. Each file reads its config.json, and composes layers."""

from collections.abc import Callable

from ...checkpoint.config import Config
from ..architecture import Architecture
from . import granite, idefics3, llama, minicpmv, minimax, mistral, phi3, pixtral, qwen

# By `architectures`, since converted checkpoints often carry another family's `model_type`.
FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "GraniteForCausalLM": granite.build,
    "Idefics3ForConditionalGeneration": idefics3.build,
    "LlamaForCausalLM": llama.build,
    "LlavaForConditionalGeneration": pixtral.build,
    "MiniCPMV": minicpmv.build,
    "MiniMaxM2ForCausalLM": minimax.build,
    "MistralForCausalLM": mistral.build,
    "MixtralForCausalLM": mistral.build_mixtral,
    "Phi3ForCausalLM": phi3.build,
    "Qwen2ForCausalLM": qwen.build_qwen2,
    "Qwen3ForCausalLM": qwen.build_qwen3,
    "Qwen3MoeForCausalLM": qwen.build_qwen3_moe,
}


def standard_class_name(name: str) -> str:
    """save_pretrained records the class that it was called on, which may be FSDP's subclass, or a base model."""
    name = name.removeprefix("FSDP").replace("LLaMA", "Llama")
    with_head = name.removesuffix("Model") + "ForCausalLM"
    return with_head if name.endswith("Model") and with_head in FAMILIES else name
