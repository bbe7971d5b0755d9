"""Model families. Each reads its own config.json into an `Architecture`, which the shared decoder runs."""

from collections.abc import Callable

from ...common.errors import Diagnosis, quoted
from . import idefics3, llama, minicpmv, minimax, mistral, pixtral, qwen
from .architecture import Architecture
from .config import Config

FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "Idefics3ForConditionalGeneration": idefics3.describe,
    "LlamaForCausalLM": llama.describe,
    "LlavaForConditionalGeneration": pixtral.describe,
    "MiniCPMV": minicpmv.describe,
    "MiniMaxM2ForCausalLM": minimax.describe,
    "MistralForCausalLM": mistral.describe,
    "MixtralForCausalLM": mistral.describe_mixtral,
    "Qwen2ForCausalLM": qwen.describe_qwen2,
    "Qwen3ForCausalLM": qwen.describe_qwen3,
    "Qwen3MoeForCausalLM": qwen.describe_qwen3_moe,
}


def standard_class_name(name: str) -> str:
    """save_pretrained records the class that it was called on, which may be FSDP's subclass, or a base model."""
    name = name.removeprefix("FSDP").replace("LLaMA", "Llama")
    with_head = name.removesuffix("Model") + "ForCausalLM"
    return with_head if name.endswith("Model") and with_head in FAMILIES else name


def describe_model(config: Config) -> Architecture:
    """Dispatch on `architectures`: converted checkpoints often carry another family's `model_type`."""
    names = config.get("architectures", list[str], [])
    family = next((FAMILIES[name] for name in names if name in FAMILIES), None)
    if family is None:
        raise Diagnosis(
            f"the architecture {quoted(names[0])} is not supported" if names else "config.json names no architecture",
            where="reading config.json",
            because=f"`architectures` must hold one of {', '.join(FAMILIES)}",
            fix="leave out --model-impl, so that it runs on transformers' model code",
        )
    return family(config)
