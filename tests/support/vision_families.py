"""Tiny Qwen and Gemma image models, with transformers' own preprocessing and forward pass as their oracle."""

import copy
import json

import numpy as np
import torch
import transformers
from transformers.models.gemma3.image_processing_pil_gemma3 import Gemma3ImageProcessorPil
from transformers.models.gemma4.image_processing_pil_gemma4 import Gemma4ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from . import families
from .checkpoints import RAGGED
from .image_models import FIRST_ADDED, PARTS_TEMPLATE, randomized, write_image_tokenizer

_QWEN_TOWER = {"depth": 3, "hidden_size": 40, "intermediate_size": 53, "num_heads": 2, "patch_size": 4}
_QWEN3_TOWER = _QWEN_TOWER | {"num_position_embeddings": 25}
_DEEPSTACK = _QWEN3_TOWER | {"deepstack_visual_indexes": [0, 2]}
_MROPE = {"rope_type": "default", "rope_theta": 50.0, "mrope_section": [4, 3, 1]}
_QWEN3 = {"head_dim": 16, "num_hidden_layers": 3, "rope_parameters": _MROPE}
_HALF_ROTATED = {"rope_parameters": _MROPE | {"partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]}}
_TOWER = {"hidden_size": 36, "intermediate_size": 53, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_GEMMA4_TOWER = _TOWER | {
    "num_key_value_heads": 2,
    "head_dim": 12,
    "position_embedding_size": 150,
    "pooling_kernel_size": 2,
}
_WHOLE = {"use_bidirectional_attention": "vision"}
# transformers' name for the family, its decoder's settings, and its tower's.
CASES = {
    "qwen2.5-vl": (
        "Qwen2_5_VL",
        {"hidden_size": 96, "rope_parameters": _MROPE},
        _QWEN_TOWER | {"window_size": 24, "fullatt_block_indexes": [1]},
    ),
    "qwen3-vl": ("Qwen3VL", _QWEN3, _DEEPSTACK),
    "qwen3-vl-moe": (
        "Qwen3VLMoe",
        _QWEN3 | {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 21},
        _DEEPSTACK,
    ),
    "qwen3.5": ("Qwen3_5", families.DELTA_NET | _HALF_ROTATED, _QWEN3_TOWER),
    "qwen3.5, with experts": ("Qwen3_5Moe", families.DELTA_NET | families.GATED_EXPERTS | _HALF_ROTATED, _QWEN3_TOWER),
    "gemma3": ("Gemma3", families.GEMMA3, _TOWER | {"image_size": 56}),
    "gemma4": ("Gemma4", families.GEMMA4 | families.NO_TABLES | _WHOLE, _GEMMA4_TOWER | {"standardize": True}),
    "gemma4, small": ("Gemma4", families.GEMMA4 | families.GEMMA4_SMALL, _GEMMA4_TOWER | {"use_clipped_linears": True}),
    "gemma4, unified": (
        "Gemma4Unified",
        families.GEMMA4 | _WHOLE,
        {"mm_embed_dim": 20, "output_proj_dims": 20, "mm_posemb_size": 80, "patch_size": 4, "pooling_kernel_size": 2},
    ),
}
# For each kind of preprocessing: the placeholder and the tokens around it, what a template writes, and its settings.
_KINDS = {
    "Qwen": (
        ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
        "<|vision_start|><|image_pad|><|vision_end|>",
        {"size": {"shortest_edge": 600, "longest_edge": 4000}, "patch_size": 4, "image_std": [0.4, 0.5, 0.6]},
    ),
    "Gemma3": (
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "<start_of_image>",
        {"size": {"height": 56, "width": 56}, "image_mean": [0.4, 0.5, 0.6]},
    ),
    "Gemma4": (
        ["<|image|>", "<|image>", "<image|>"],
        "<|image|>",
        {"max_soft_tokens": 70, "patch_size": 4, "pooling_kernel_size": 2, "do_normalize": False},
    ),
}
_PROCESSORS = {"Qwen": Qwen2VLImageProcessorPil, "Gemma3": Gemma3ImageProcessorPil, "Gemma4": Gemma4ImageProcessorPil}


def _kind_of(name):
    return next(kind for kind in _KINDS if name.startswith(kind))


def write_vision_family(folder, case, text=(), vision=()):
    family, own_text, own_vision = copy.deepcopy(CASES[case])
    text, vision, outer = RAGGED | own_text | dict(text), own_vision | dict(vision), {"image_token_id": FIRST_ADDED}
    if family.startswith("Qwen"):
        vision["out_hidden_size"] = text["hidden_size"]
    if family == "Gemma3":
        outer = {"image_token_index": FIRST_ADDED, "mm_tokens_per_image": 49}
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(text_config=text, vision_config=vision, **outer)
    model = randomized(getattr(transformers, f"{family}ForConditionalGeneration")(config))
    for name, values in [*model.named_buffers(), *model.named_parameters()]:
        if name.endswith(("_min", "_max")) and "k_proj" not in name:  # The others stay infinite.
            values.uniform_(1, 2).mul_(-1 if name.endswith("_min") else 1)
        elif ".std_" in name or "position_embedding_table" in name or ".experts." in name:
            values.data.normal_(0, 0.2)
    tokens, written, processor = _KINDS[_kind_of(family)]
    write_image_tokenizer(folder, tokens, PARTS_TEMPLATE.replace("IMAGE", written).replace("STRING", "{{ m.content }}"))
    model.save_pretrained(folder)  # After the tokenizer, to which its config would add a token.
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def image_processor(folder):
    kind = _kind_of(json.loads((folder / "config.json").read_text())["architectures"][0])
    return _PROCESSORS[kind].from_pretrained(folder)


def preprocess(folder, pictures, **kwargs):
    return image_processor(folder)(pictures, return_tensors="pt", **kwargs)


def vision_oracle(folder, pictures, **kwargs):
    """A function like a causal model's, for prompts that hold these pictures."""
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )
    name, inputs = type(model).__name__, dict(preprocess(folder, pictures, **kwargs)) if pictures else {}
    inputs = {key: value for key, value in inputs.items() if not key.startswith("num_")}
    if "Unified" in name and pictures:  # Its processor needs torchvision. It is Gemma 4's, with larger patches.
        larger = {"patch_size": 8, "pooling_kernel_size": 1}
        inputs = {key: value for key, value in preprocess(folder, pictures, **larger).items() if key in inputs}

    @torch.no_grad()
    def forward(ids, **options):
        types = {"token_type_ids" if "Gemma3" in name else "mm_token_type_ids": (ids == FIRST_ADDED).long()}
        if "Unified" in name:  # These are the masks of `generate`. Its `forward` alone would make others.
            embeddings, positions = torch.zeros(*ids.shape, 1), torch.arange(ids.shape[1])[None]
            options["attention_mask"] = model.create_masks_for_generate(
                model.config, embeddings, None, None, positions, **types
            )
        return model(input_ids=ids, **inputs, **types, **options)

    return forward


def as_patches(pixels, side):
    """[3, height, width] as [rows, columns, 3, side, side]."""
    return np.moveaxis(pixels.reshape(3, -1, side, pixels.shape[2] // side, side), (1, 3), (0, 1))
