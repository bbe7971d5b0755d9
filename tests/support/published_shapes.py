"""Sparse checkpoints with the sizes, tensor names and formats of published ones. transformers gives the shapes."""

import json
import re
from typing import NamedTuple

import torch
import transformers

from tests.support.real_shapes import write_sparse


def by_blocks(rows, columns):
    scales = [-(-rows // 128), -(-columns // 128)]
    return {"weight": ("F8_E4M3", [rows, columns]), "weight_scale_inv": ("F32", scales)}


def by_tensor(rows, columns):
    return {"weight": ("F8_E4M3", [rows, columns]), "weight_scale_inv": ("BF16", []), "activation_scale": ("BF16", [])}


def nvfp4(rows, columns):
    codes = {"weight": ("U8", [rows, columns // 2]), "weight_scale": ("F8_E4M3", [rows, columns // 16])}
    return codes | {"weight_scale_2": ("F32", []), "input_scale": ("F32", [])}


def w4a16(rows, columns):
    codes = {"weight_packed": ("I32", [rows, columns // 8]), "weight_scale": ("BF16", [rows, columns // 32])}
    return codes | {"weight_shape": ("I32", [2])}


class Published(NamedTuple):
    model: str
    config: dict  # Where it differs from that model's defaults in transformers.
    quantization: dict | None = None
    quantized: str = "(?!)"  # A pattern of modules.
    format: object = None
    decoder: str = "model.language_model."  # An image model's name for it.


GEMMA4_31B = {
    "hidden_size": 5376,
    "intermediate_size": 21504,
    "num_hidden_layers": 60,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "num_global_key_value_heads": 4,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
GEMMA3_4B = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
SIGLIP = {
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "image_size": 896,
    "patch_size": 14,
    "vision_use_head": False,
}
QWEN3_8B = {"intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
KIMI = {
    "vocab_size": 163840,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "n_routed_experts": 384,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
NEMOTRON_NANO = {
    "hidden_size": 2688,
    "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
    "mamba_num_heads": 64,
    "num_key_value_heads": 2,
    "n_routed_experts": 128,
    "num_experts_per_tok": 6,
    "moe_intermediate_size": 1856,
    "moe_shared_expert_intermediate_size": 3712,
}
INT4 = {
    "config_groups": {"group_0": {"weights": {"num_bits": 4, "group_size": 32}}},
    "quant_method": "compressed-tensors",
}
NESTED = "language_model.model."
PUBLISHED = {
    "gemma-3-4b": Published(
        "Gemma3ForConditionalGeneration", {"text_config": GEMMA3_4B, "vision_config": SIGLIP}, decoder=NESTED
    ),
    "Qwen3-VL-8B-FP8": Published(
        "Qwen3VLForConditionalGeneration",
        {"text_config": QWEN3_8B, "vision_config": {"out_hidden_size": 4096}},
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        r"language_model.*_proj$",
        by_blocks,
    ),
    "Gemma-4-31B-IT-NVFP4": Published(
        "Gemma4ForConditionalGeneration",
        {"text_config": GEMMA4_31B, "vision_config": {}},
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        r"language_model.*\.mlp\.",
        nvfp4,
    ),
    "gpt-oss-120b": Published("GptOssForCausalLM", {}, {"quant_method": "mxfp4"}),
    "GLM-4.5-Air": Published("Glm4MoeForCausalLM", {"head_dim": 128, "attention_bias": True}),
    "GLM-4.7-Flash": Published("Glm4MoeLiteForCausalLM", {}),
    "Ministral-3-8B": Published(
        "Mistral3ForConditionalGeneration",
        {"text_config": {"model_type": "ministral3"}, "tie_word_embeddings": False},
        {"quant_method": "fp8", "activation_scheme": "static"},
        r"language_model.*_proj$",
        by_tensor,
        NESTED,
    ),
    "DeepSeek-V3": Published(
        "DeepseekV3ForCausalLM",
        {"max_position_embeddings": 163840},
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        "_proj",
        by_blocks,
    ),
    "Qwen3.5-35B-A3B-FP8": Published(
        "Qwen3_5MoeForConditionalGeneration",
        {"vision_config": {"out_hidden_size": 2048}},
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        r"language_model.*_proj(_qkv|_z)?$",
        by_blocks,
    ),
    "Qwen3-Next-80B-A3B": Published("Qwen3NextForCausalLM", {}),
    "Nemotron-3-Nano-NVFP4": Published(
        "NemotronHForCausalLM",
        NEMOTRON_NANO,
        {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        r"\.mixer\..*(in|out|up|down)_proj$",
        nvfp4,
    ),
    "LFM2-1.2B": Published(
        "Lfm2ForCausalLM", {"hidden_size": 2048, "num_hidden_layers": 16, "full_attn_idxs": [2, 5, 8, 10, 12, 14]}
    ),
    "Kimi-K2.5": Published(
        "Kimi_K25ForConditionalGeneration",
        {"text_config": KIMI, "tie_word_embeddings": False},
        INT4,
        r"\.experts\.",
        w4a16,
        NESTED,
    ),
}


def write_published(folder, name, config=None):
    """`config` takes the place of the one that transformers would write."""
    own = PUBLISHED[name]
    model_class = getattr(transformers, own.model)
    with torch.device("meta"):
        model = model_class(model_class.config_class(**json.loads(json.dumps(own.config))))
    tensors = {}
    for tensor, values in model.state_dict().items():
        if tensor != "lm_head.weight" or not model.config.tie_word_embeddings:
            tensors |= _as_stored(own, _published_name(own, tensor), list(values.shape))
    saved = json.loads(model.config.to_json_string()) | {
        "architectures": [own.model],
        "quantization_config": own.quantization,
    }
    return write_sparse(folder, config or saved, tensors)


def _published_name(own, name):
    if own.model.startswith("Nemotron"):
        return name.replace("model.", "backbone.")
    if own.decoder != NESTED:
        return name
    return name.removeprefix("model.").replace("language_model.", NESTED).replace("lm_head", "language_model.lm_head")


def _as_stored(own, name, shape):
    if not (stack := re.fullmatch(r"(.*\.experts)\.(gate_up|up|down)_proj", name)):
        module = name.removesuffix(".weight")
        is_quantized = len(shape) == 2 and re.search(own.quantized, module)
        return _linear(own, module, *shape) if is_quantized else {name: ("BF16", shape)}
    if own.model == "GptOssForCausalLM":
        groups = [shape[0], shape[2], shape[1] // 32]
        return {f"{name}_blocks": ("U8", [*groups, 16]), f"{name}_scales": ("U8", groups)}
    linears, tensors = stack[2].split("_"), {}
    for module in (f"{stack[1]}.{expert}.{linear}_proj" for expert in range(shape[0]) for linear in linears):
        tensors |= _linear(own, module, shape[1] // len(linears), shape[2])
    return tensors


def _linear(own, module, rows, columns):
    parts = own.format(rows, columns) if own.format else {"weight": ("BF16", [rows, columns])}
    return {f"{module}.{suffix}": part for suffix, part in parts.items()}
