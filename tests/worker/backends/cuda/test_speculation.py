"""Drafts, with graphs and two steps in flight."""

from tests.support.checkpoints import write_checkpoint
from tests.support.engines import make_sequence, run
from tests.support.speculation import looping, with_free_drafts
from tests.worker.backends.cuda.test_models import load_on_gpu
from tests.worker.backends.cuda.test_rich_requests import SHAPE


def test_a_model_that_drafts_for_itself_is_always_right_and_changes_no_bit(gpu, tmp_path):
    folder = write_checkpoint(tmp_path, "Llama", num_key_value_heads=1, **SHAPE)
    model = with_free_drafts(load_on_gpu(folder, spec_model=str(folder), max_model_len=48, max_num_seqs=2))
    speculator = model.engine.speculator

    def answers():
        return run(model, [looping(model), make_sequence(model, [1, 2], 24, temperature=1, frequency_penalty=0.5)])

    drafted, model.engine.speculator = answers(), None
    assert drafted == answers() and speculator.accepted_tokens == speculator.draft_tokens > 20
    assert model.summary.count(" on cuda (") == 2
