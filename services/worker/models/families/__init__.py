"""The built-in model families. Each file reads its config.json, and composes layers."""

from collections.abc import Callable

from ...checkpoint.config import Config
from ..architecture import Architecture
from . import (
    bert,
    deepseek,
    gemma3,
    gemma4,
    glm,
    gpt_oss,
    granite,
    idefics3,
    lfm2,
    llama,
    minicpmv,
    minimax,
    mistral,
    mistral3,
    modernbert,
    nemotron_h,
    phi3,
    pixtral,
    qwen,
    qwen3_5,
    qwen_vl,
)

# By `architectures`, since converted checkpoints often carry another family's `model_type`.
FAMILIES: dict[str, Callable[[Config], Architecture]] = {
    "DeepseekV3ForCausalLM": deepseek.build,
    "Gemma3ForCausalLM": gemma3.build,
    "Gemma3ForConditionalGeneration": gemma3.build,
    "Gemma4ForCausalLM": gemma4.build,
    "Gemma4ForConditionalGeneration": gemma4.build,
    "Gemma4UnifiedForCausalLM": gemma4.build_unified,
    "Gemma4UnifiedForConditionalGeneration": gemma4.build_unified,
    "Glm4MoeForCausalLM": glm.build,
    "Glm4MoeLiteForCausalLM": glm.build_flash,
    "GptOssForCausalLM": gpt_oss.build,
    "GraniteForCausalLM": granite.build,
    "Idefics3ForConditionalGeneration": idefics3.build,
    "KimiK25ForConditionalGeneration": deepseek.build_kimi_k25,
    "Kimi_K25ForConditionalGeneration": deepseek.build_kimi_k25,  # As transformers saves it.
    "Lfm2ForCausalLM": lfm2.build,
    "Lfm2MoeForCausalLM": lfm2.build_moe,
    "LlamaForCausalLM": llama.build,
    "LlavaForConditionalGeneration": pixtral.build,
    "MiniCPMV": minicpmv.build,
    "MiniMaxM2ForCausalLM": minimax.build,
    "Ministral3ForCausalLM": mistral.build_ministral3,
    "Mistral3ForConditionalGeneration": mistral3.build,
    "MistralForCausalLM": mistral.build,
    "MixtralForCausalLM": mistral.build_mixtral,
    "NemotronHForCausalLM": nemotron_h.build,
    "Phi3ForCausalLM": phi3.build,
    "Qwen2_5_VLForConditionalGeneration": qwen_vl.build_qwen2_5,
    "Qwen2ForCausalLM": qwen.build_qwen2,
    "Qwen3ForCausalLM": qwen.build_qwen3,
    "Qwen3MoeForCausalLM": qwen.build_qwen3_moe,
    "Qwen3VLForConditionalGeneration": qwen_vl.build_qwen3,
    "Qwen3VLMoeForConditionalGeneration": qwen_vl.build_qwen3_moe,
    "Qwen3NextForCausalLM": qwen3_5.build_next,
    "Qwen3_5ForCausalLM": qwen3_5.build,
    "Qwen3_5ForConditionalGeneration": qwen3_5.build,
    "Qwen3_5MoeForCausalLM": qwen3_5.build_moe,
    "Qwen3_5MoeForConditionalGeneration": qwen3_5.build_moe,
}
# By the start of the class's name. Each is also given its classifier's number of labels, or 0.
ENCODERS: dict[str, Callable[[Config, int], Architecture]] = {
    "Bert": bert.build,
    "Camembert": bert.build_roberta,
    "DistilBert": bert.build_distilbert,
    "MPNet": bert.build_mpnet,
    "ModernBert": modernbert.build,
    "Roberta": bert.build_roberta,
    "XLMRoberta": bert.build_roberta,
}
# A variant of these that we lack is refused. On transformers' code it would take no images, which is their purpose.
IMAGE_FAMILIES = ("Idefics3ForConditionalGeneration", "LlavaForConditionalGeneration", "MiniCPMV")


def standard_class_name(name: str) -> str:
    """save_pretrained records the class that it was called on, which may be FSDP's subclass, or a base model."""
    name = name.removeprefix("FSDP").replace("LLaMA", "Llama")
    with_head = name.removesuffix("Model") + "ForCausalLM"
    return with_head if name.endswith("Model") and with_head in FAMILIES else name
