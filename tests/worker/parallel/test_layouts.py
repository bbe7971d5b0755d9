"""Tiny models over real rank processes, against transformers and against one rank."""

import functools
import json

import pytest

from tests.support import families
from tests.support.checkpoints import load_oracle, worst_error, write_checkpoint
from tests.support.engines import load
from tests.support.quantized import quantize
from tests.support.ranks import run_group
from tests.support.scenarios import REQUESTS, alone_and_together, only_alone
from tests.worker.models.test_families import GRANITE
from tokenyard.common.errors import Diagnosis
from tokenyard.common.settings.parallel import ParallelSettings
from tokenyard.worker.checkpoint.config import Config
from tokenyard.worker.models.builtin import describe_builtin

BIASED = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
WINDOWED = {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 4}
MODELS = {
    # Eight ranks divide none of its sizes. A prompt is large enough to be summed by slices.
    "wide": ("Llama", BIASED | {"num_attention_heads": 12, "num_key_value_heads": 3, "hidden_size": 168}),
    "deep": ("Qwen3", WINDOWED | {"num_hidden_layers": 9, "head_dim": 16, "tie_word_embeddings": True}),
    "qwen2": ("Qwen2", {"num_hidden_layers": 3}),
    "granite": ("Granite", GRANITE | BIASED),
    "phi3": ("Phi3", {"pad_token_id": None}),
    **families.CASES,
    **{f"whole {name}": case for name, case in families.QUANTIZABLE.items()},
    "whole qwen3-next": families.WHOLE_HYBRIDS["qwen3-next"],
}
SETTINGS = {"device": "cpu", "dtype": "float32", "max_model_len": 304, "enable_prefix_caching": False}
TIGHT = SETTINGS | {"num_gpu_blocks_override": 22}  # So that the batch preempts.


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(
        lambda name: write_checkpoint(tmp_path_factory.mktemp(name), MODELS[name][0], **MODELS[name][1])
    )


def check_against_transformers(folder, answers):
    oracle = load_oracle(folder)
    assert (
        max(worst_error(oracle, prompt, answer) for (prompt, _), answer in zip(REQUESTS, answers, strict=True)) < 0.002
    )


@pytest.mark.slow
def test_eight_tensor_ranks_with_uneven_shares_and_replicated_kv_heads(checkpoint):
    folder = checkpoint("wide")
    answers, fingerprint, summary, _ = run_group(alone_and_together, folder, {"tensor_parallel_size": 8}, **SETTINGS)
    check_against_transformers(folder, answers)
    assert "8 tensor-parallel ranks, over gloo, summing over shared memory" in summary
    assert fingerprint != load(folder, **SETTINGS).info.model.fingerprint


@pytest.mark.slow
def test_seven_stages_with_tied_embeddings_give_the_bits_and_the_fingerprint_of_one_rank(checkpoint):
    folder, layout = checkpoint("deep"), {"pipeline_parallel_size": 7, "pp_layer_partition": "1,1,3,1,1,1,1"}
    answers, fingerprint, summary, preemptions = run_group(
        alone_and_together, folder, layout, max_num_batched_tokens=50, **TIGHT
    )
    assert (answers, fingerprint) == alone_and_together(load(folder, **SETTINGS))[:2]
    assert "7 stages of 1,1,3,1,1,1,1 layers" in summary and preemptions
    check_against_transformers(folder, answers)


@pytest.mark.slow
def test_the_reference_back_end_runs_both_kinds_of_rank(checkpoint):
    folder, layout = checkpoint("qwen2"), {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    answers, summary = run_group(only_alone, folder, layout, backend="reference", **SETTINGS)
    check_against_transformers(folder, answers)
    assert "2 tensor-parallel ranks in each of 2 stages" in summary


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "layout"),
    [("granite", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}), ("phi3", {"tensor_parallel_size": 3})],
)
def test_multipliers_and_fused_matrices_are_split_like_the_rest(checkpoint, family, layout):
    answers, *_ = run_group(alone_and_together, checkpoint(family), layout, **SETTINGS)
    check_against_transformers(checkpoint(family), answers)


TWO_BY_TWO = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "format", "layout"),
    [
        ("gemma3", None, {"tensor_parallel_size": 2}),
        ("gemma4, small", None, TWO_BY_TWO),
        ("whole gemma4", "modelopt", {"tensor_parallel_size": 3}),  # A rank's columns start within a group.
        ("whole gpt-oss", "gpt-oss", TWO_BY_TWO),
        ("gpt-oss", None, {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("glm", None, {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("whole deepseek", "fp8", TWO_BY_TWO),
        ("qwen3.5, with experts", None, {"tensor_parallel_size": 2, "enable_expert_parallel": True}),
        ("whole qwen3-next", "fp8", {"tensor_parallel_size": 2}),
        ("nemotron, latent", None, TWO_BY_TWO),
        ("nemotron", None, {"pipeline_parallel_size": 3, "pp_layer_partition": "1,1,3"}),  # One stage has no cache.
        ("lfm2", None, {"tensor_parallel_size": 2}),
        ("ministral3", None, {"tensor_parallel_size": 2}),
    ],
)
def test_sinks_latents_shared_caches_states_and_4_bit_floats_are_split_too(checkpoint, tmp_path, case, format, layout):
    folder, twin = quantize(checkpoint(case), tmp_path, format) if format else [checkpoint(case)] * 2
    answers, *_ = run_group(alone_and_together, folder, layout, **SETTINGS)
    check_against_transformers(twin, answers)


@pytest.mark.parametrize(
    "layout", [{"pipeline_parallel_size": 3}, {"pipeline_parallel_size": 2, "pp_layer_partition": "2,3"}]
)
def test_layers_that_share_a_cache_cannot_be_on_different_stages(checkpoint, layout):
    model = describe_builtin(Config(json.loads((checkpoint("gemma4, small") / "config.json").read_text())))
    with pytest.raises(Diagnosis, match="last 4 share a KV cache"):
        model.check_layout(ParallelSettings(**layout), None)
