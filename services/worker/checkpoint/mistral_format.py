"""Mistral's own params.json and tensor names, put in transformers' terms so that nothing else need know them."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ...common.errors import quoted
from .config import Config
from .headers import StoredTensor, checkpoint_fault

PARAMS = "params.json"
_OF_IMAGES = ("vision_encoder.", "vision_language_adapter.", "patch_merger.", "pre_mm_projector_norm.")

_SIZES = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "vocab_size": "vocab_size",
}
_OTHER_KEYS = (
    *("n_kv_heads", "head_dim", "norm_eps", "rope_theta", "yarn", "moe", "tied_embeddings"),
    *("sliding_window", "_sliding_window", "max_position_embeddings", "max_seq_len"),
    *("vision_encoder", "max_batch_size"),
)
_TOWER_SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "image_size",
    "patch_size",
)
_ONLY_VALUES = {"model_type": "transformer", "causal": True, "activation": "silu"}
_UNSTATED_LENGTH = 128_000  # As far as Mistral's own code goes.

_MODULES = {
    r"tok_embeddings": r"model.embed_tokens",
    r"norm": r"model.norm",
    r"output": r"lm_head",
    r"layers\.(\d+)\.attention_norm": r"model.layers.\1.input_layernorm",
    r"layers\.(\d+)\.ffn_norm": r"model.layers.\1.post_attention_layernorm",
    r"layers\.(\d+)\.attention\.w([qkvo])": r"model.layers.\1.self_attn.\2_proj",
    r"layers\.(\d+)\.feed_forward\.w1": r"model.layers.\1.mlp.gate_proj",
    r"layers\.(\d+)\.feed_forward\.w2": r"model.layers.\1.mlp.down_proj",
    r"layers\.(\d+)\.feed_forward\.w3": r"model.layers.\1.mlp.up_proj",
    r"layers\.(\d+)\.feed_forward\.(gate|experts\.\d+\.w[123])": r"model.layers.\1.block_sparse_moe.\2",
    r"vision_encoder\.(.*)\.w([qkvo])": r"vision_tower.\1.\2_proj",
    r"vision_encoder\.(.*)\.w1": r"vision_tower.\1.gate_proj",
    r"vision_encoder\.(.*)\.w2": r"vision_tower.\1.down_proj",
    r"vision_encoder\.(.*)\.w3": r"vision_tower.\1.up_proj",
    r"vision_encoder\.(patch_conv|ln_pre|.*_norm)": r"vision_tower.\1",
    r"vision_language_adapter\.w_in": r"multi_modal_projector.linear_1",
    r"vision_language_adapter\.w_out": r"multi_modal_projector.linear_2",
}


def translate_params(values: dict[str, Any]) -> Config:
    params = Config(values, PARAMS)
    _refuse_others(params, [*_SIZES, *_OTHER_KEYS])
    config: dict[str, Any] = {theirs: params.size(key) for key, theirs in _SIZES.items()}
    heads, layers = params.size("n_heads"), params.size("n_layers")
    if heads % (kv_heads := params.size("n_kv_heads", heads)):
        raise params.wrong("n_kv_heads", f"it is {kv_heads}, which does not divide the {heads} heads")
    if layers > 10_000:
        raise params.wrong("n_layers", f"it is {layers}, and the limit is 10,000")
    config |= _windows(params, layers)
    # The first Mistral 7B states no base, and has a window. Later models that state none use the larger one.
    theta = params.positive("rope_theta", 1e4 if isinstance(values.get("sliding_window"), int | float) else 1e6)
    config |= {
        "architectures": ["MistralForCausalLM"],
        "num_key_value_heads": kv_heads,
        "head_dim": params.size("head_dim", params.size("dim") // heads),
        "rms_norm_eps": params.positive("norm_eps"),
        "tie_word_embeddings": params.get("tied_embeddings", bool, False),
        "max_position_embeddings": params.size("max_position_embeddings", params.size("max_seq_len", _UNSTATED_LENGTH)),
        "rope_parameters": {"rope_type": "default", "rope_theta": theta} | _yarn(params.section("yarn")),
    }
    if moe := params.section("moe"):
        _refuse_others(moe, ["num_experts", "num_experts_per_tok"])
        if "layer_types" in config:
            raise params.wrong("sliding_window", "a mixture of experts takes one window for all its layers")
        config |= {
            "architectures": ["MixtralForCausalLM"],
            "num_local_experts": moe.size("num_experts"),
            "num_experts_per_tok": moe.size("num_experts_per_tok"),
        }
    return Config(_with_tower(config, params.section("vision_encoder")), PARAMS)


def translate_tensors(stored: Mapping[str, StoredTensor], config: Config) -> dict[str, StoredTensor]:
    """A tensor that is not known here keeps its name, and the plan refuses it."""
    tensors, merges_patches = {}, any(name.startswith("patch_merger.") for name in stored)
    text_head = _head_size(config.section("text_config") or config, 4096, 32)
    tower_head = _head_size(config.section("vision_config"), 1024, 16)
    for name, tensor in stored.items():
        if merges_patches and name.startswith(_OF_IMAGES):  # Such a model's text alone is served.
            continue
        module, _, suffix = name.rpartition(".")
        matches = ((re.fullmatch(ours, module), theirs) for ours, theirs in _MODULES.items())
        known = (f"{match.expand(theirs)}.{suffix}" for match, theirs in matches if match)
        new_name = next(known, name) if suffix == "weight" or name.startswith(_OF_IMAGES) else name
        if new_name in tensors:
            because = f"{tensor.path.name} has it under Mistral's name and under transformers'"
            raise checkpoint_fault(f"the checkpoint holds {quoted(new_name)} twice", because)
        is_rotated = name.endswith((".wq.weight", ".wk.weight"))
        head_size = tower_head if name.startswith(_OF_IMAGES) else text_head
        tensors[new_name] = dataclasses.replace(tensor, interleaved_head=head_size) if is_rotated else tensor
    return tensors


def _head_size(config: Config, width: int, heads: int) -> int:
    """The numbers are transformers' defaults."""
    return config.size("head_dim", config.size("hidden_size", width) // config.size("num_attention_heads", heads))


def _with_tower(text: dict[str, Any], vision: Config) -> dict[str, Any]:
    """Pixtral's. The later towers, which merge patches, are left out."""
    if not vision or vision.size("spatial_merge_size", 1) > 1:
        return text
    ids = ("image_token_id", "image_break_token_id", "image_end_token_id")  # The tokenizer has its own.
    known = (*_TOWER_SIZES, *ids, "num_channels", "rope_theta", "adapter_bias", "spatial_merge_size", "max_image_size")
    _refuse_others(vision, known)
    tower = {key: vision.size(key) for key in _TOWER_SIZES} | {"num_channels": vision.size("num_channels", 3)}
    theta = vision.positive("rope_theta", 1e4)
    return {
        "architectures": ["LlavaForConditionalGeneration"],
        "text_config": text | {"model_type": "mixtral" if "num_local_experts" in text else "mistral"},
        "vision_config": {**tower, "model_type": "pixtral", "hidden_act": "silu", "rope_theta": theta},
        "multimodal_projector_bias": vision.get("adapter_bias", bool, True),
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "full",
    }


def _refuse_others(section: Config, known: Iterable[str]) -> None:
    """Mistral's format names no architecture, so a new key is the only sign of a new one."""
    for key in sorted(section.values.keys() - set(known)):
        value = section.values[key]
        if value not in (None, _ONLY_VALUES[key]) if key in _ONLY_VALUES else value:
            because = f"it is {quoted(value)}, and that is not supported in Mistral's format"
            fix = "serve the model's files in transformers' format; if the key changes no answer, remove it"
            raise section.wrong(key, because, fix)


def _windows(params: Config, layers: int) -> dict[str, Any]:
    """A list is a pattern that repeats over the layers, with null for those that see everything."""
    key = "sliding_window" if params.values.get("sliding_window") is not None else "_sliding_window"
    if not isinstance(pattern := params.values.get(key), list):
        return {"sliding_window": None if pattern is None else params.size(key)}
    sizes = {Config({key: each}, PARAMS).size(key) for each in pattern if each is not None}
    if not pattern or layers % len(pattern) or len(sizes) > 1:
        raise params.wrong(key, f"a list must repeat evenly over the {layers} layers, and hold only one size and null")
    kinds = ["full_attention" if each is None else "sliding_attention" for each in pattern]
    return {"sliding_window": max(sizes, default=None), "layer_types": kinds * (layers // len(pattern))}


def _yarn(yarn: Config) -> dict[str, Any]:
    if not yarn:
        return {}
    _refuse_others(yarn, ["factor", "original_max_position_embeddings", "alpha", "beta", "apply_scale"])
    return {
        "rope_type": "yarn",
        "factor": yarn.positive("factor"),
        "original_max_position_embeddings": yarn.size("original_max_position_embeddings"),
        "beta_fast": yarn.positive("beta", 32.0),
        "beta_slow": yarn.positive("alpha", 1.0),
        "attention_factor": None if yarn.get("apply_scale", bool, True) else 1.0,
    }
