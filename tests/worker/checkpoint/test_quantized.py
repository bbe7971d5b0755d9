"""Each quantized format, against the plain twin that its own library makes of it."""

import functools
import json
import shutil

import pytest
import safetensors.torch
import torch

from tests.support import families
from tests.support.checkpoints import edit_json, load_oracle, worst_error, write_checkpoint
from tests.support.engines import BACKENDS, generate, load, random_tokens
from tests.support.quantized import quantize
from tests.support.scenarios import alone_and_together
from tokenyard.common.errors import Diagnosis
from tokenyard.common.lifecycle.reporter import Reporter

WHOLE = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "head_dim": 64}
MODELS = {
    "whole": ("Qwen2", WHOLE),
    # Its last groups and blocks are short, and no size suits a word or a panel.
    "ragged": ("Llama", {"hidden_size": 156, "intermediate_size": 139, "attention_bias": True, "mlp_bias": True}),
    "experts": ("Mixtral", WHOLE | {"num_local_experts": 4}),
    "fused": ("Phi3", WHOLE | {"pad_token_id": None, "num_key_value_heads": 1}),
    "odd groups": ("Llama", {"hidden_size": 96, "intermediate_size": 176, "head_dim": 8, "mlp_bias": True}),
    **families.QUANTIZABLE,
    **families.WHOLE_HYBRIDS,
}
MIXED = {r"0\..*k_proj": None, r"1\..*up_proj": {"bits": 8}, "o_proj": {"group_size": 128}, "lm_head": {}}
MIXED_EXPERTS = {r"experts\.1\.": None, r"1\..*experts\.2\.w3": {"bits": 8}, r"\.gate$": {"bits": 8}}
CASES = {
    "gptq": ("whole", "gptq", {"shards": 3}),
    "gptq, asymmetric": ("whole", "gptq", {"sym": False, "group_size": 64}),
    "gptq v2, asymmetric, 8 bits": ("whole", "gptq", {"sym": False, "bits": 8, "checkpoint_format": "gptq_v2"}),
    "gptq, asymmetric, 8 bits, by channel": ("whole", "gptq", {"sym": False, "bits": 8, "group_size": -1}),
    "gptq, act-order": ("whole", "gptq", {"sym": False, "desc_act": True}),
    "gptq, mixed": ("whole", "gptq", {"overrides": MIXED}),
    "gptq, ragged": ("ragged", "gptq", {"sym": False, "group_size": 64}),
    "gptq, ragged, act-order": ("ragged", "gptq", {"desc_act": True, "checkpoint_format": "gptq_v2"}),
    "gptq, mixed experts": ("experts", "gptq", {"overrides": MIXED_EXPERTS}),
    "gptq, experts in act-order": ("experts", "gptq", {"desc_act": True}),
    "gptq, fused, act-order": ("fused", "gptq", {"desc_act": True}),
    "awq, fused": ("fused", "awq", {}),
    "fp8 by block, fused": ("fused", "fp8", {"strategy": "block"}),
    "awq": ("whole", "awq", {"group_size": 64}),
    "compressed-tensors": ("whole", "compressed-tensors", {"group_size": 128}),
    "compressed-tensors, act-order": ("whole", "compressed-tensors", {"sym": False, "actorder": "group"}),
    "compressed-tensors, 8 bits": ("ragged", "compressed-tensors", {"sym": False, "bits": 8, "group_size": -1}),
    "fp8 by tensor": ("whole", "fp8", {"strategy": "tensor"}),
    "fp8 by channel": ("ragged", "fp8", {"strategy": "channel"}),
    "fp8 by block": ("ragged", "fp8", {"strategy": "block"}),
    "fp8 by block, experts": ("experts", "fp8", {"strategy": "block"}),
    "w8a8": ("ragged", "preset", {}),
    "w8a8, asymmetric": ("fused", "preset", {"sym": False}),
    "mxfp4": ("whole", "preset", {"preset": "MXFP4"}),
    "nvfp4": ("odd groups", "preset", {"preset": "NVFP4", "overrides": {"lm_head": {}}}),
    "modelopt nvfp4": ("experts", "modelopt", {"overrides": {"self_attn": None}}),
    "modelopt fp8": ("whole", "modelopt", {"algorithm": "FP8"}),
    "gpt-oss in mxfp4": ("gpt-oss", "gpt-oss", {}),
    "gemma4 in nvfp4": ("gemma4", "modelopt", {}),
    "qwen3.5 in gptq": ("qwen3.5", "gptq", {"overrides": {"shared_expert_gate|in_proj_[ab]": None}}),
    "qwen3-next in fp8": ("qwen3-next", "fp8", {"strategy": "block"}),
    "nemotron in nvfp4": ("nemotron", "modelopt", {}),
    "deepseek in fp8": ("deepseek", "fp8", {"strategy": "block"}),
    "deepseek in nvfp4": ("deepseek", "modelopt", {}),
    "deepseek in gptq, act-order": ("deepseek", "gptq", {"sym": False, "desc_act": True}),
}
PROMPT = random_tokens(45)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    plain = functools.cache(
        lambda name: write_checkpoint(tmp_path_factory.mktemp(name), MODELS[name][0], **MODELS[name][1])
    )

    @functools.cache
    def write(case):
        model, kind, options = CASES[case]
        folder, twin = quantize(plain(model), tmp_path_factory.mktemp("case"), kind, **options)
        return folder, load_oracle(twin)

    return write


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_logprobs_match_the_formats_own_library_and_repeat_in_a_batch(checkpoint, case, backend):
    folder, oracle = checkpoint(case)
    model = load(folder, dtype="float32", enable_prefix_caching=False, **backend)
    # The CPU kernels round activations to 16-bit integers for every format but FP8.
    is_exact = backend["backend"] == "reference" or "fp8" in case
    assert worst_error(oracle, PROMPT, generate(model, PROMPT)) < (0.001 if is_exact else 0.005)
    if backend["backend"] == "cpu":
        alone_and_together(model, 3)


def changed(checkpoint, case, tmp_path, change=lambda tensors: None, **options):
    folder = shutil.copytree(checkpoint(case)[0], tmp_path / "changed", ignore=shutil.ignore_patterns("*quant*"))
    change(tensors := safetensors.torch.load_file(folder / "model.safetensors"))
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text()).get("quantization_config", {})
    edit_json(folder / "config.json", quantization_config=config | options)
    return folder


DOWN = "model.layers.1.mlp.down_proj"


def put(suffix, make):
    return lambda tensors: tensors.update({f"{DOWN}.{suffix}": make(tensors.get(f"{DOWN}.{suffix}"))})


def drop(suffix):
    return lambda tensors: tensors.pop(f"{DOWN}.{suffix}")


@pytest.mark.parametrize(
    ("case", "options", "said"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "'bitsandbytes' is not supported"),
        ("awq", {"version": "GEMV"}, "AWQ's 'gemv' layout"),
        ("gptq, asymmetric", {"checkpoint_format": "marlin"}, "GPTQ's 'marlin' layout"),
        ("gptq, asymmetric", {"bits": 3}, "number of bits"),
        ("gptq, asymmetric", {"change": put("qweight", lambda old: old[:24].clone())}, "qweight has the wrong shape"),
        ("compressed-tensors", {"change": put("weight_packed", lambda old: old[:, :24].clone())}, "has 3 bits"),
        ("gptq, asymmetric", {"change": drop("qzeros")}, "lacks the tensor .*qzeros"),
        ("gptq, asymmetric", {"change": put("scales", lambda old: old[:, 1:].clone())}, "scales has the wrong shape"),
        ("gptq, asymmetric", {"change": put("weight", lambda _: torch.ones(128, 256))}, "also holds"),
        ("gptq, act-order", {"change": drop("g_idx")}, "lacks the tensor .*g_idx"),
        ("compressed-tensors", {"format": "mxfp8-quantized"}, "'mxfp8-quantized' is not supported"),
        ("nvfp4", {"change": drop("weight_global_scale")}, "lacks the tensor .*weight_global_scale"),
        ("nvfp4", {"change": put("weight_scale", lambda old: old[:, 1:].clone())}, "scale has the wrong shape"),
        ("modelopt fp8", {"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "ModelOpt's 'W4A8_AWQ'"),
        ("modelopt fp8", {"change": put("pre_quant_scale", lambda _: torch.ones(256))}, "also holds"),
        ("w8a8, asymmetric", {"change": drop("weight_zero_point")}, "lacks the tensor .*zero_point"),
        ("compressed-tensors", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("compressed-tensors, act-order", {"change": drop("weight_zero_point")}, "lacks the tensor .*zero_point"),
        ("fp8 by tensor", {"change": drop("weight_scale")}, "lacks the tensor .*weight_scale"),
        ("fp8 by tensor", {"change": put("weight", lambda old: old.view(torch.float8_e5m2))}, "'F8_E5M2'"),
        ("fp8 by block", {"weight_block_size": [64, 64]}, "wrong shape"),
    ],
)
def test_what_we_cannot_read_is_refused_by_name_before_any_weight(checkpoint, tmp_path, case, options, said):
    reports = []
    with pytest.raises(Diagnosis, match=said):
        load(changed(checkpoint, case, tmp_path, **options), Reporter(reports.append))
    assert not reports


@pytest.mark.parametrize(
    ("case", "options", "said"),
    [
        ("gptq, act-order", {"desc_act": False}, "does not say desc_act"),
        ("gptq, act-order", {"change": put("g_idx", lambda old: old + 1)}, "outside the 8"),
        ("gptq, act-order", {"change": put("g_idx", lambda old: torch.cat([old[1:], (old[:1] + 1) % 8]))}, "32 col"),
        ("gptq, asymmetric", {"change": put("bias", lambda _: torch.ones(128))}, "has a bias"),
        ("gptq, asymmetric", {"change": put("g_idx", torch.zeros_like)}, "out of order"),
        ("gptq, asymmetric", {"change": put("scales", lambda old: old / 0)}, "not a finite number"),
        ("awq", {"change": lambda tensors: tensors["model.norm.weight"].fill_(torch.inf)}, "norm.weight is damaged"),
        ("fp8 by tensor", {"change": put("weight", lambda old: torch.full_like(old, torch.nan))}, "NaN"),
        ("mxfp4", {"change": put("weight_scale", lambda old: torch.full_like(old, 255))}, "not a finite number"),
        ("nvfp4", {"change": put("weight_global_scale", torch.zeros_like)}, "not a finite number"),
    ],
)
def test_values_that_would_be_misread_stop_the_load(checkpoint, tmp_path, case, options, said):
    with pytest.raises(Diagnosis, match=said):
        load(changed(checkpoint, case, tmp_path, **options))


def test_a_zero_bias_and_symmetric_zeros_under_the_wrong_version_change_nothing(checkpoint, tmp_path):
    def as_second_version(tensors):
        put("bias", lambda _: torch.zeros(128))(tensors)
        tensors[f"{DOWN}.qzeros"] += 0x11111111

    expected = generate(load(checkpoint("gptq, mixed")[0]), PROMPT)
    for version in ("gptq", "gptq_v2"):
        folder = changed(checkpoint, "gptq, mixed", tmp_path / version, as_second_version, checkpoint_format=version)
        assert generate(load(folder), PROMPT) == expected


def test_layers_past_the_last_are_skipped_only_if_the_config_says_what_they_are(tmp_path):
    folder = write_checkpoint(tmp_path, "MiniMaxM2", head_dim=8, num_local_experts=2, num_experts_per_tok=1)
    edit_json(folder / "config.json", num_hidden_layers=1, num_mtp_modules=0)
    with pytest.raises(Diagnosis, match=r"also holds the tensor 'model\.layers\.1\."):
        load(folder)
    edit_json(folder / "config.json", num_mtp_modules=1)
    assert generate(load(folder), PROMPT).finish_reason == "length"


@pytest.mark.parametrize(
    ("case", "code"),
    [
        ("awq", "int4"),
        ("w8a8", "int8"),
        ("modelopt fp8", "fp8"),
        ("modelopt nvfp4", "fp4"),
        ("gpt-oss in mxfp4", "fp4"),
    ],
)
def test_dummy_weights_are_packed_as_the_config_says(checkpoint, case, code):
    real, dummy = (load(checkpoint(case)[0], load_format=kind) for kind in ("auto", "dummy"))
    assert real.summary == dummy.summary and f"{code} and bfloat16 weights" in real.summary
    assert generate(dummy, PROMPT).finish_reason == "length"


@pytest.mark.slow
def test_smollm2_in_8_bit_gptq_still_answers(processes, smol, tmp_path):
    server = processes.serve(quantize(smol, tmp_path, "gptq", bits=8, group_size=128)[0], "--max-model-len=256")
    question = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
    assert "Paris" in server.call("/v1/chat/completions", question)[1]["choices"][0]["message"]["content"]
