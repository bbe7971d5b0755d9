"""With real kernels, tokens and logprobs are those of plain decoding, bit for bit."""

import json
import shutil

import pytest
import safetensors.torch
import torch

from tests.support import rich_scenarios
from tests.support.bare_router import BareRouter, work
from tests.support.checkpoints import RAGGED, edit_json, write_checkpoint
from tests.support.engines import BACKENDS, load, run
from tests.support.ranks import run_group
from tests.support.speculation import NGRAM, both_ways, every_way, every_way_drafting, looping, with_free_drafts

TIGHT = {"num_gpu_blocks_override": 21, "max_num_batched_tokens": 23, "max_model_len": 304}


@pytest.fixture(scope="module")
def cousin(tiny, tmp_path_factory):
    """`tiny` with noise on its weights, another type, less padding and a shorter context: it is often right."""
    folder, generator = shutil.copytree(tiny, tmp_path_factory.mktemp("cousin") / "model"), torch.manual_seed(0)
    weights = {
        name: (each * (1 + 0.1 * torch.randn(each.shape, generator=generator)))[:260].half()
        for name, each in safetensors.torch.load_file(folder / "model.safetensors").items()
    }
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    edit_json(folder / "config.json", vocab_size=260, max_position_embeddings=280)
    return folder


@pytest.fixture(params=["ngram", "draft model"])
def method(request, cousin):
    return NGRAM if request.param == "ngram" else {"spec_model": str(cousin)}


@pytest.fixture(scope="module")
def plain(tiny):
    return every_way(load(tiny, enable_prefix_caching=False))


@pytest.mark.parametrize("settings", [{}, TIGHT, {"max_num_seqs": 1}], ids=["roomy", "tight", "one slot"])
def test_any_sampling_gives_the_plain_answers(tiny, plain, method, settings):
    model = load(tiny, **method, **settings)
    answers, (_, drafted, right) = every_way_drafting(model)
    assert answers == plain and 0 < right < drafted
    assert bool(model.engine.scheduler.preemptions) == (settings is TIGHT)


def test_grammars_scored_prompts_and_images_give_the_plain_replies(tiny, method):
    model, width = with_free_drafts(load(tiny, **method)), RAGGED["hidden_size"]
    plain = rich_scenarios.one_by_one(load(tiny), width)
    assert rich_scenarios.one_by_one(model, width) == rich_scenarios.twice_together(model, width)[0] == plain
    assert model.engine.speculator.drafts


GRAMMARS = {
    "repeating": {"grammar": 'start: ("ab" /[cd]/)+'},
    "ending": {"grammar": 'start: "abab" /[cd]/ "ababab"'},
    "after a marker": {"grammar": 'start: ("cd" /[ab]/)+', "starts_after": b"ab"},
    "with bad words": {"grammar": "start: /[abc]+/", "bad_words": [{"token_ids": [97, 97]}, {"token_ids": [98, 99]}]},
    "that cannot roll back": {"grammar": 'start: text "abababab"\ntext[max_tokens=9]: /[ab]+/'},
}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", GRAMMARS)
def test_drafts_are_accepted_under_a_grammar_and_change_no_token(tiny, name, backend):
    model = with_free_drafts(load(tiny, dtype="float32", **NGRAM, **backend))
    router, speculator = rich_scenarios.connect(model, 1), model.engine.speculator
    biases = dict.fromkeys(b"ab", 20)
    requests = [work([seed], 30, constraints=GRAMMARS[name], logit_bias=biases, min_tokens=7) for seed in range(4)]
    drafted, model.engine.speculator = router.ask(*requests), None
    assert drafted == router.ask(*requests) and 0 < speculator.accepted_tokens < speculator.draft_tokens


def test_a_model_that_drafts_for_itself_is_always_right_at_any_temperature(tiny):
    _, (_, drafted, right) = every_way_drafting(load(tiny, spec_model=str(tiny), **TIGHT))
    assert right == drafted > 100


@pytest.mark.parametrize("settings", [{"backend": "reference"}, {"model_impl": "transformers"}], ids=str)
def test_it_works_on_torch_too(tiny, method, settings):
    """There a sum may depend on the batch, so the logprobs are only close."""
    plain, model = (load(tiny, dtype="float32", **settings, **more) for more in ({}, method))
    (expected,), (answer,) = (run(each, [looping(each)]) for each in (plain, with_free_drafts(model)))
    assert answer.tokens == expected.tokens and model.engine.speculator.accepted_tokens
    assert [each.chosen for each in answer.logprobs] == pytest.approx([e.chosen for e in expected.logprobs], abs=1e-4)


def test_a_draft_model_may_run_on_transformers_code(tiny, plain, tmp_path):
    gemma = write_checkpoint(tmp_path, "Gemma", head_dim=16)
    model = with_free_drafts(load(tiny, spec_model=str(gemma)))
    assert run(model, [looping(model)]) == plain[-1:] and model.engine.speculator.drafts


@pytest.mark.slow
def test_rank_0_drafts_for_tensor_ranks_in_a_pipeline(tiny, cousin):
    layout = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    plain, (answers, (_, drafted, right)) = run_group(both_ways, tiny, layout, device="cpu", spec_model=str(cousin))
    assert answers == plain and 0 < right < drafted


@pytest.mark.slow
def test_a_server_drafts_right_changes_no_answer_and_counts_its_drafts(tiny, tiny_server, processes):
    config = json.dumps({"method": "draft_model", "model": str(tiny), "num_speculative_tokens": 3})
    server = processes.serve(tiny, "--max-model-len=64", "--speculative-config", config)
    assert f"up to 3 draft tokens a step from {tiny}" in server.process.output
    for seed in range(3):
        body = {"prompt": "ab", "max_tokens": 50, "temperature": seed / 2, "seed": seed, "logprobs": 2, "stop": "zz"}
        assert server.stream(**body).whole() == tiny_server.stream(**body).whole()
    names = "drafts", "draft_tokens", "accepted_tokens"
    drafts, drafted, right = (server.metric(f"vllm:spec_decode_num_{name}_total") for name in names)
    assert 0 < drafts <= right <= drafted <= 3 * drafts


@pytest.mark.parametrize("drafter", ["tiny", "cousin"])
def test_logits_that_are_not_finite_end_only_the_answers_that_they_would_without_drafts(
    tiny, drafter, request, tmp_path
):
    """Token 7 has no finite embedding. Some answers choose it, and in others it is only a rejected draft token."""
    folder = shutil.copytree(tiny, tmp_path / "model")
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][7] = torch.nan
    safetensors.torch.save_file(weights, folder / "model.safetensors")
    requests = [work([5, 6], 12, allowed_token_ids=range(1, 12), seed=seed, logprobs=1) for seed in range(40)]
    drafting = with_free_drafts(load(folder, dtype="float32", spec_model=str(request.getfixturevalue(drafter))))
    plain, drafted = (
        [BareRouter(model.engine, model.info).ask(each)[0] for each in requests]
        for model in (load(folder, dtype="float32"), drafting)
    )
    assert drafted == plain and len({reply.ending for reply in plain}) == 2
