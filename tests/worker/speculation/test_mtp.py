"""A wrong draft changes no answer, so drafts are held against transformers, and counted."""

import functools
import shutil

import pytest
import torch

from tests.support import families, rich_scenarios
from tests.support.checkpoints import RAGGED, write_checkpoint
from tests.support.engines import BACKENDS, load, make_sequence, random_tokens, run
from tests.support.mtp import draft_logprobs, make_transparent, write_with_mtp
from tests.support.ranks import run_group
from tests.support.speculation import MTP, both_ways, every_way, every_way_drafting, with_free_drafts
from tokenyard.common.lifecycle.reporter import Reporter
from tokenyard.common.settings.worker import WorkerSettings
from tokenyard.common.sources import open_source
from tokenyard.worker.startup.description import describe

CASES = ["qwen3.5", "qwen3.5, with experts", "qwen3-next", "deepseek", "glm", "glm, flash"]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def write(case):
        (family, config), folder = families.CASES[case], tmp_path_factory.mktemp("mtp")
        return folder, *write_with_mtp(folder, family, **config)

    return write


def worst_draft_error(model, oracle, layer, prompt, tokens=14):
    """Over every draft of an answer, and the number of tokens in them."""
    drafter, sequence, seen, errors = model.engine.speculator._drafter, make_sequence(model, prompt, tokens), [], []
    admit, launch, draft = drafter._admission, drafter._launch, drafter.draft

    def launch_and_read(step):
        seen.append((result := launch(step)()).logprobs(0, 5))
        return lambda: result

    def draft_and_compare(drafts):
        draft(drafts)
        for expected, ours in zip(draft_logprobs(oracle, layer, sequence.tokens, drafts[0][1]), seen, strict=True):
            errors.append((expected[ours.top_ids] - torch.tensor(ours.top_values)).abs().max().item())
        seen.clear()

    drafter._admission = lambda own: admit(own)._replace(sampling=own.sampling)
    drafter._launch, drafter.draft = launch_and_read, draft_and_compare
    drafter.chances = lambda own, may_invest: [1.0] * 3 if drafter._state_of(own) else []
    drafter.learn = lambda drafted, accepted: None
    run(with_free_drafts(model), [sequence])
    return max(errors), len(errors)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_the_logprobs_of_each_draft_token_match_transformers(checkpoint, case, backend):
    folder, *oracle = checkpoint(case)
    model = load(folder, dtype="float32", max_num_batched_tokens=9, **MTP, **backend)
    error, count = worst_draft_error(model, *oracle, random_tokens(23))
    assert error < 5e-4 and count > 20


@pytest.mark.parametrize("case", ["qwen3.5, with experts", "deepseek"])
def test_answers_and_the_fingerprint_are_those_without_it(checkpoint, case):
    plain, model = (load(checkpoint(case)[0], max_model_len=304, **more) for more in ({}, MTP))
    answers, (_, drafted, right) = every_way_drafting(model)
    assert answers == every_way(plain) and 0 < right < drafted
    assert model.info.model.fingerprint == plain.info.model.fingerprint and "from its MTP layer" in model.summary
    width = RAGGED["hidden_size"]
    assert rich_scenarios.twice_together(model, width)[0] == rich_scenarios.one_by_one(plain, width)


@pytest.mark.parametrize("case", ["qwen3.5", "glm"])
def test_a_layer_that_computes_what_the_model_does_is_always_right_at_any_temperature(checkpoint, case, tmp_path):
    make_transparent(folder := shutil.copytree(checkpoint(case)[0], tmp_path / "model"))
    _, (_, drafted, right) = every_way_drafting(load(folder, dtype="float32", **MTP))
    assert right == drafted > 100


@pytest.mark.parametrize("case", ["qwen3.5", "deepseek"])
def test_a_checkpoint_that_was_saved_without_the_layer_is_served_with_a_notice(case, tmp_path):
    family, config = families.CASES[case]
    folder, settings = write_checkpoint(tmp_path, family, **config), WorkerSettings(**MTP)
    said = " ".join(describe(open_source(str(folder), Reporter(print), settings), settings).checkpoint_notices())
    assert "left out, since the checkpoint lacks the tensor" in said and "runs without speculation" in said
    assert load(folder, **MTP).engine.speculator is None


@pytest.mark.slow
@pytest.mark.parametrize("stages", [1, 2])
def test_the_last_stages_ranks_draft_together(checkpoint, tmp_path, stages):
    make_transparent(folder := shutil.copytree(checkpoint("qwen3.5, with experts")[0], tmp_path / "model"))
    layout = {"tensor_parallel_size": 2, "pipeline_parallel_size": stages}
    plain, (answers, (_, drafted, right)) = run_group(both_ways, folder, layout, device="cpu", dtype="float32", **MTP)
    assert answers == plain and right == drafted > 50
