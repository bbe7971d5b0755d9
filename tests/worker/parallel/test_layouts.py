"""Tiny models over real rank processes, against transformers and against one rank."""

import functools

import pytest

from tests.support.checkpoints import load_oracle, worst_error, write_checkpoint
from tests.support.engines import load
from tests.support.ranks import run_group
from tests.support.scenarios import REQUESTS, alone_and_together, only_alone
from tests.worker.models.test_families import GRANITE

BIASED = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
WINDOWED = {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 4}
MODELS = {
    # Eight ranks divide none of its sizes. A prompt is large enough to be summed by slices.
    "wide": ("Llama", BIASED | {"num_attention_heads": 12, "num_key_value_heads": 3, "hidden_size": 168}),
    "deep": ("Qwen3", WINDOWED | {"num_hidden_layers": 9, "head_dim": 16, "tie_word_embeddings": True}),
    "qwen2": ("Qwen2", {"num_hidden_layers": 3}),
    "granite": ("Granite", GRANITE | BIASED),
    "phi3": ("Phi3", {"pad_token_id": None}),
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
