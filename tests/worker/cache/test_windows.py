"""Models with sliding windows, in a KV cache that is far too small for every layer to keep the whole context."""

import shutil

import pytest
import safetensors.torch

from tests.support.checkpoints import load_oracle, worst_error, write_checkpoint
from tests.support.engines import BACKENDS, NATIVE, generate, load, make_sequence, random_tokens, run
from tests.support.ranks import run_group
from tests.support.scenarios import LONG_PROMPT, long_answers
from tests.support.speculation import NGRAM, with_free_drafts
from tokenyard.common.errors import Diagnosis
from tokenyard.common.lifecycle.reporter import Reporter
from tokenyard.worker.cache.groups import one_group
from tokenyard.worker.startup import memory_plan

SLIDING, FULL = "sliding_attention", "full_attention"
HYBRID = {"use_sliding_window": True, "sliding_window": 37, "layer_types": [SLIDING, SLIDING, FULL] * 2}
# A block of this flag spans all six layers. The context has 64, of which four layers need only 20.
TIGHT = {"num_gpu_blocks_override": 35, "max_model_len": 1024}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("hybrid"), "Qwen3", head_dim=16, num_hidden_layers=6, **HYBRID)


def keeping_everything(folder, loader=load, **settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(memory_plan, "group_layers", lambda specs, *_: one_group(len(specs)))
        return loader(folder, **settings)


@pytest.mark.parametrize("backend", NATIVE)
def test_freeing_changes_no_bit_alone_in_a_batch_or_from_the_prefix_cache(hybrid, backend):
    model = load(hybrid, **TIGHT, **backend)
    answers, cached = long_answers(model)
    assert (answers, cached) == long_answers(keeping_everything(hybrid, **backend)) and cached == 896
    assert model.engine.scheduler.preemptions
    with pytest.raises(Diagnosis, match="cannot hold one sequence of 1024 tokens"):
        keeping_everything(hybrid, **TIGHT, **backend)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("impl", ["tokenyard", "transformers"])
def test_logprobs_match_transformers(hybrid, backend, impl):
    model = load(hybrid, dtype="float32", model_impl=impl, **TIGHT, **backend)
    assert worst_error(load_oracle(hybrid), LONG_PROMPT, generate(model, LONG_PROMPT, 40)) < 5e-4


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_layers_of_different_shapes_share_the_blocks(tmp_path, backend):
    shapes = {"head_dim": 16, "global_head_dim": 32, "hidden_size_per_layer_input": 0}
    folder = write_checkpoint(tmp_path, "Gemma4", num_hidden_layers=6, **shapes, **HYBRID)
    model = load(folder, dtype="float32", num_gpu_blocks_override=42, max_model_len=1024, **backend)
    assert model.engine.scheduler.cache.groups.windows == (0, 37)
    assert worst_error(load_oracle(folder), LONG_PROMPT, generate(model, LONG_PROMPT, 20)) < 2e-3


def test_a_model_whose_layers_all_have_windows_serves_any_length_from_one_windows_room(tmp_path):
    folder = write_checkpoint(tmp_path, "Mistral", sliding_window=37)
    model = load(folder, num_gpu_blocks_override=20)
    assert model.info.model.max_model_len == 1024
    assert long_answers(model)[0] == long_answers(keeping_everything(folder))[0]


def test_a_prompt_is_admitted_only_when_its_window_fits_so_none_is_computed_twice(tmp_path):
    folder = write_checkpoint(tmp_path, "Mistral", sliding_window=700)
    model = load(folder, num_gpu_blocks_override=70, max_num_batched_tokens=256, enable_prefix_caching=False)
    run(model, [make_sequence(model, random_tokens(600, seed), 20) for seed in range(4)])
    assert model.engine.scheduler.preemptions == 0


@pytest.mark.slow
def test_a_pipeline_gives_the_same_bits(hybrid):
    answers, _ = run_group(long_answers, hybrid, {"pipeline_parallel_size": 2}, device="cpu", **TIGHT)
    assert answers == long_answers(load(hybrid))[0]


def test_rejected_draft_tokens_find_their_window_again(hybrid):
    prompt, model = random_tokens(7) * 120, with_free_drafts(load(hybrid, **TIGHT, **NGRAM))
    sampling = {"allowed_token_ids": prompt[:3], "temperature": 1, "seed": 0}
    assert generate(model, prompt, 150, **sampling) == generate(load(hybrid), prompt, 150, **sampling)
    assert 0 < model.engine.speculator.accepted_tokens < model.engine.speculator.draft_tokens


def test_beside_a_draft_model_every_position_is_kept_and_check_says_so(hybrid, processes):
    model = with_free_drafts(load(hybrid, spec_model=str(hybrid)))
    assert generate(model, LONG_PROMPT, 60) == generate(load(hybrid), LONG_PROMPT, 60)
    assert model.engine.speculator.accepted_tokens == model.engine.speculator.draft_tokens > 0
    processes.start("check", hybrid, f"--spec-model={hybrid}").expect("keep their whole context in the KV cache")


@pytest.mark.parametrize("backend", BACKENDS)
def test_another_requests_nans_in_a_freed_block_spoil_nothing(hybrid, tmp_path, backend):
    weights = safetensors.torch.load_file(hybrid / "model.safetensors")
    weights["model.embed_tokens.weight"][300].fill_(float("nan"))
    safetensors.torch.save_file(weights, shutil.copytree(hybrid, tmp_path / "model") / "model.safetensors")
    model = load(tmp_path / "model", enable_prefix_caching=False, **backend)
    good = make_sequence(model, LONG_PROMPT[:100], 60, allowed_token_ids=range(256))

    def add_a_bad_one():
        if not good.finished and not model.engine.scheduler.waiting:
            model.engine.scheduler.add(make_sequence(model, [300] * 16))

    assert run(model, [good], add_a_bad_one)[0].finish_reason == "length"


def test_a_context_that_was_not_asked_for_shrinks_to_what_the_groups_hold(hybrid):
    reports = []
    assert load(hybrid, Reporter(reports.append), num_gpu_blocks_override=30).info.model.max_model_len == 800
    assert "800 tokens, not the model's 1024" in reports[0].notice
