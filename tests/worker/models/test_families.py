"""Each family and each rotary scaling, against transformers on tiny checkpoints."""

import functools

import pytest
import torch

from tests.support import families
from tests.support.checkpoints import load_oracle, worst_error, write_checkpoint
from tests.support.engines import BACKENDS, generate, load, random_tokens


def rope(kind, **options):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **options}}


EXTENDED = {"factor": 4.0, "original_max_position_embeddings": 256}
LONG = {"long_factor": [1.0, 2.0, 3.0, 5.0, 8.0], "short_factor": [1.0, 1.1, 1.2, 1.3, 1.4], **EXTENDED}
WINDOWED = {"use_sliding_window": True, "sliding_window": 37, "max_window_layers": 1}
SPARSE = {"num_experts": 19, "num_experts_per_tok": 3, "moe_intermediate_size": 21}
MINIMAX = {
    "num_local_experts": 9,
    "num_experts_per_tok": 4,
    "head_dim": 16,
    **rope("default", partial_rotary_factor=0.5),
}
GRANITE = {"embedding_multiplier": 3, "attention_multiplier": 0.11, "residual_multiplier": 0.6, "logits_scaling": 1.7}
PHI3 = {"pad_token_id": None, "original_max_position_embeddings": 256}
CASES = {
    "llama": ("Llama", {}),
    "llama, tied, with biases": ("Llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama, wide heads, sharded": ("Llama", {"head_dim": 80, "num_key_value_heads": 6, "shard_size": "100KB"}),
    "llama, 60 heads on one": ("Llama", {"head_dim": 4, "num_attention_heads": 60, "num_key_value_heads": 1}),
    "llama, float16 file": ("Llama", {"dtype": torch.float16}),
    "llama, float32 file": ("Llama", {"dtype": torch.float32}),
    "linear": ("Llama", rope("linear", factor=3.0)),
    "dynamic": ("Llama", rope("dynamic", factor=2.0)),
    "llama3": ("Llama", rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **EXTENDED)),
    "yarn": ("Llama", rope("yarn", **EXTENDED)),
    "yarn, tuned": ("Llama", rope("yarn", beta_fast=8.0, truncate=False, mscale=0.7, mscale_all_dim=1.0, **EXTENDED)),
    "longrope": ("Llama", rope("longrope", **LONG)),
    "qwen2": ("Qwen2", {}),
    "qwen2, windowed": ("Qwen2", WINDOWED),
    "qwen3": ("Qwen3", {"head_dim": 128, "tie_word_embeddings": True}),
    "qwen3, windowed, with biases": ("Qwen3", {"head_dim": 24, "attention_bias": True, **WINDOWED}),
    "mistral": ("Mistral", {"sliding_window": None, "head_dim": 64}),
    "mixtral": ("Mixtral", {"num_local_experts": 5, "sliding_window": 300}),
    "mixtral, one expert a token": ("Mixtral", {"num_local_experts": 3, "num_experts_per_tok": 1}),
    "qwen3-moe, with a plain layer": ("Qwen3Moe", SPARSE | {"mlp_only_layers": [0], "head_dim": 16}),
    "qwen3-moe, renormalized": ("Qwen3Moe", SPARSE | {"norm_topk_prob": True, "attention_bias": True}),
    "minimax-m2": ("MiniMaxM2", MINIMAX),
    "mistral, windowed": ("Mistral", {"sliding_window": 300}),
    "granite": ("Granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite, tied": ("Granite", GRANITE | {"tie_word_embeddings": True}),
    "phi3, windowed": ("Phi3", PHI3 | {"sliding_window": 100}),
    "phi3, longrope on part of a head": (
        "Phi3",
        PHI3 | {"hidden_size": 120, "tie_word_embeddings": True} | rope("longrope", partial_rotary_factor=0.5, **LONG),
    ),
    **families.CASES,
}
PROMPT = random_tokens(530)  # Past the trained length, the windows and two of attention's segments.


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def write(case):
        family, config = CASES[case]
        folder = write_checkpoint(tmp_path_factory.mktemp("family"), family, **config)
        return folder, load_oracle(folder)

    return write


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 5e-4), ("auto", 0.03)])
def test_logprobs_match_transformers(checkpoint, case, backend, dtype, tolerance):
    folder, oracle = checkpoint(case)
    model = load(folder, dtype=dtype, max_num_batched_tokens=200, **backend)
    if dtype == "auto" and any("experts" in name for name in oracle.state_dict()):
        tolerance = 0.25  # Among 530 tokens, rounding the cache tips some near tie between two experts.
    assert worst_error(oracle, PROMPT, generate(model, PROMPT, 6)) < tolerance


def test_gemma3_leaves_float16_unless_it_is_asked_for(tmp_path):
    folder = write_checkpoint(tmp_path, "Gemma3", torch.float16, **families.GEMMA3)
    assert [load(folder, dtype=dtype).info.model.dtype for dtype in ("auto", "float16")] == ["bfloat16", "float16"]


def test_longrope_uses_its_short_factors_for_a_short_context(checkpoint):
    folder, oracle = checkpoint("longrope")
    model = load(folder, dtype="float32", max_model_len=256)
    assert worst_error(oracle, PROMPT[:200], generate(model, PROMPT[:200])) < 5e-4


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_weights_are_narrowed_as_torch_narrows_them(checkpoint, tmp_path, backend, dtype):
    folder, _ = checkpoint("llama, float32 file")
    oracle = load_oracle(folder)
    for parameter in oracle.parameters():
        if parameter.ndim == 2:
            parameter.data = parameter.data.to(getattr(torch, dtype)).float()
    oracle.save_pretrained(tmp_path)
    assert generate(load(folder, dtype=dtype, **backend), PROMPT) == generate(
        load(tmp_path, dtype=dtype, **backend), PROMPT
    )
