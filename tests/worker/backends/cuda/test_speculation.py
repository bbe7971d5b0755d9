"""Drafts, with graphs and two steps in flight."""

import pytest

from tests.support import families, rich_scenarios
from tests.support.bare_router import work
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import make_sequence, run
from tests.support.mtp import write_with_mtp
from tests.support.speculation import MTP, NGRAM, looping, with_free_drafts
from tests.worker.backends.cuda.test_models import load_on_gpu
from tests.worker.backends.cuda.test_rich_requests import SHAPE
from tests.worker.speculation.test_mtp import worst_draft_error


def test_a_model_that_drafts_for_itself_is_always_right_and_changes_no_bit(gpu, tmp_path):
    folder = write_checkpoint(tmp_path, "Llama", num_key_value_heads=1, **SHAPE)
    model = with_free_drafts(load_on_gpu(folder, spec_model=str(folder), max_model_len=48, max_num_seqs=2))
    speculator = model.engine.speculator

    def answers():
        return run(model, [looping(model), make_sequence(model, [1, 2], 24, temperature=1, frequency_penalty=0.5)])

    drafted, model.engine.speculator = answers(), None
    assert drafted == answers() and speculator.accepted_tokens == speculator.draft_tokens > 20
    assert model.summary.count(" on cuda (") == 2


@pytest.mark.parametrize(
    "case", [families.WHOLE_HYBRIDS["qwen3.5"], families.QUANTIZABLE["deepseek"]], ids=["qwen", "mla"]
)
def test_an_mtp_layers_logprobs_match_transformers(gpu, tmp_path, case):
    oracle = write_with_mtp(tmp_path, case[0], **case[1])
    model = load_on_gpu(tmp_path, dtype="float16", max_model_len=32, max_num_seqs=2, max_num_batched_tokens=8, **MTP)
    error, count = worst_draft_error(model, *oracle, [1, 2, 3, 4, 5], tokens=9)
    assert model.runner.mtp.graphs and count > 8
    assert error < 0.15  # In float16, torch itself is off by 0.06 on this Qwen.


def test_drafts_under_a_grammar_change_no_bit(gpu, tmp_path):
    folder = write_checkpoint(tmp_path, "Llama", num_key_value_heads=1, **SHAPE)
    model = with_free_drafts(load_on_gpu(folder, max_model_len=48, max_num_seqs=2, **NGRAM))
    router, speculator = rich_scenarios.connect(model, 1), model.engine.speculator
    requests = [work([seed], 20, logprobs=1, constraints={"grammar": 'start: ("ab" /[cd]/)+'}) for seed in (1, 2)]
    drafted, model.engine.speculator = router.ask(*requests), None
    assert drafted == router.ask(*requests) and speculator.accepted_tokens > 5
