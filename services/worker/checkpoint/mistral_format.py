"""Mistral's own params.json and tensor names, put in transformers' terms so that nothing else need know them."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

from ...common.errors import quoted
from ...common.sources.mistral_params import merged_patches
from .config import Config
from .headers import StoredTensor, checkpoint_fault

PARAMS = "params.json"
_MISTRAL3, _TRAINED = "Mistral3ForConditionalGeneration", "original_max_position_embeddings"
_CONVERT = "serve the model's files in transformers' format"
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
    *("vision_encoder", "max_batch_size", "llama_4_scaling", "quantization", "quantization_config"),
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
    r"pre_mm_projector_norm": r"multi_modal_projector.norm",
    r"patch_merger\.merging_layer": r"multi_modal_projector.patch_merger.merging_layer",
    r"layers\.(\d+)\.attention\.(q|k|v|kv)_fake_quantizer": r"model.layers.\1.self_attn.\2_proj",
}
_KNOWN_SUFFIX = re.compile(r"weight(_\w+)?|\w+_scale")
_SUFFIXES = {"qscale_weight": "weight_scale", "qscale_act": "input_scale"}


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
    if scaling := params.section("llama_4_scaling"):
        config = _with_query_scaling(config, scaling)
    return Config(_with_tower(config, params.section("vision_encoder")) | _quantization(params), PARAMS)


def translate_tensors(stored: Mapping[str, StoredTensor], config: Config) -> dict[str, StoredTensor]:
    """A tensor that is not known here keeps its name, and the plan refuses it."""
    tensors, merges_patches = {}, any(name.startswith("patch_merger.") for name in stored)
    lacks_tower = merges_patches and _MISTRAL3 not in config.get("architectures", list[str], [])
    text_head = _head_size(config.section("text_config") or config, 4096, 32)
    tower_head = _head_size(config.section("vision_config"), 1024, 16)
    for name, tensor in stored.items():
        if lacks_tower and name.startswith(_OF_IMAGES):  # Such a model's text alone is served.
            continue
        module, _, suffix = name.rpartition(".")
        if module.endswith("_fake_quantizer") and suffix == "qscale_act":
            suffix = f"{module.rpartition('.')[2].partition('_')[0]}_scale"
        suffix = _SUFFIXES.get(suffix, suffix)
        matches = ((re.fullmatch(ours, module), theirs) for ours, theirs in _MODULES.items())
        known = (f"{match.expand(theirs)}.{suffix}" for match, theirs in matches if match)
        new_name = next(known, name) if _KNOWN_SUFFIX.fullmatch(suffix) or name.startswith(_OF_IMAGES) else name
        if new_name in tensors:
            because = f"{tensor.path.name} has it under Mistral's name and under transformers'"
            raise checkpoint_fault(f"the checkpoint holds {quoted(new_name)} twice", because)
        head_size = tower_head if name.startswith(_OF_IMAGES) else text_head
        is_rotated = module.endswith((".wq", ".wk")) and _has_rows_of(module, tensor, stored, head_size)
        tensors[new_name] = dataclasses.replace(tensor, interleaved_head=head_size) if is_rotated else tensor
    return tensors


def _has_rows_of(module: str, tensor: StoredTensor, stored: Mapping[str, StoredTensor], head_size: int) -> bool:
    """Whether it has a row for each of the matrix's. A scale that serves several rows must serve whole heads."""
    codes = stored.get(f"{module}.weight") or stored.get(f"{module}.weight_packed")
    if not (codes and codes.shape and tensor.shape and tensor.shape[0]) or tensor.code == "I64":
        return False
    if (served := codes.shape[0] // tensor.shape[0]) > 1 and served % head_size:
        raise checkpoint_fault(f"cannot read {module} in Mistral's format", "its scales serve parts of heads", _CONVERT)
    return served == 1


def _head_size(config: Config, width: int, heads: int) -> int:
    """The numbers are transformers' defaults."""
    return config.size("head_dim", config.size("hidden_size", width) // config.size("num_attention_heads", heads))


def _with_tower(text: dict[str, Any], vision: Config) -> dict[str, Any]:
    """Pixtral's, or the later one that merges patches. Any other is left out."""
    if not vision or (merged := merged_patches(vision.values)) is None:
        return text
    ids = ("image_token_id", "image_break_token_id", "image_end_token_id")  # The tokenizer has its own.
    known = (*_TOWER_SIZES, *ids, "num_channels", "rope_theta", "adapter_bias", "spatial_merge_size", "max_image_size")
    _refuse_others(vision, [*known, *["mm_projector_id", "add_pre_mm_projector_layer_norm"] * (merged > 1)])
    tower = {key: vision.size(key) for key in _TOWER_SIZES} | {"num_channels": vision.size("num_channels", 3)}
    theta = vision.positive("rope_theta", 1e4)
    return {
        "architectures": [_MISTRAL3 if merged > 1 else "LlavaForConditionalGeneration"],
        "spatial_merge_size": merged,
        "text_config": text | {"model_type": text["architectures"][0].removesuffix("ForCausalLM").lower()},
        "vision_config": {**tower, "model_type": "pixtral", "hidden_act": "silu", "rope_theta": theta},
        "multimodal_projector_bias": vision.get("adapter_bias", bool, True),
        "vision_feature_layer": -1,
        "vision_feature_select_strategy": "full",
    }


def _with_query_scaling(config: dict[str, Any], scaling: Config) -> dict[str, Any]:
    _refuse_others(scaling, ["beta", _TRAINED])
    rope, trained = config["rope_parameters"], scaling.size(_TRAINED)
    if "num_local_experts" in config or rope.get(_TRAINED, trained) != trained:
        raise scaling.wrong(_TRAINED, "it is supported in a dense model, with the same length as in `yarn`", _CONVERT)
    rope = rope | {"llama_4_scaling_beta": scaling.get("beta", float), _TRAINED: trained}
    return config | {"architectures": ["Ministral3ForCausalLM"], "rope_parameters": rope}


def _quantization(params: Config) -> dict[str, Any]:
    """Mistral's own FP8, or a quantization_config as compressed-tensors writes it."""
    if own := params.section("quantization"):
        if (kind := own.get("qformat_weight", str)) != "fp8_e4m3":
            raise own.wrong("qformat_weight", f"it is {quoted(kind)}, and only fp8_e4m3 is supported", _CONVERT)
        return {"quantization_config": {"quant_method": "fp8"}}
    return {"quantization_config": given.values} if (given := params.section("quantization_config")) else {}


def _refuse_others(section: Config, known: Iterable[str]) -> None:
    """Mistral's format names no architecture, so a new key is the only sign of a new one."""
    for key in sorted(section.values.keys() - set(known)):
        value = section.values[key]
        if value not in (None, _ONLY_VALUES[key]) if key in _ONLY_VALUES else value:
            because = f"it is {quoted(value)}, and that is not supported in Mistral's format"
            fix = f"{_CONVERT}; if the key changes no answer, remove it"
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
