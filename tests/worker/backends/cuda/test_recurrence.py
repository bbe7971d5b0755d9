"""The recurrent layers' kernels, through tiny hybrids. Loading one holds each kernel against its reference op."""

import pytest

from tests.support import families
from tests.support.checkpoints import load_oracle, write_checkpoint
from tests.support.engines import generate, make_sequence, run
from tests.worker.backends.cuda.test_models import PROMPT, check_alone_and_in_a_batch, load_on_gpu


@pytest.fixture(scope="module", params=["qwen3.5", "nemotron", "lfm2"])
def hybrid(request, gpu, tmp_path_factory):
    family, config = families.WHOLE_HYBRIDS[request.param]
    folder = write_checkpoint(tmp_path_factory.mktemp("hybrid"), family, **config)
    return folder, load_on_gpu(folder, dtype="float16", max_model_len=160, max_num_batched_tokens=48)


def test_it_matches_transformers_and_repeats_in_a_batch(hybrid):
    folder, model = hybrid
    assert model.runner.graphs
    check_alone_and_in_a_batch(model, load_oracle(folder))


def test_snapshots_from_a_prompt_and_from_an_answer_change_no_bit(hybrid):
    _, model = hybrid
    prompt, answer = PROMPT[100:142], generate(model, PROMPT[100:142], 10)
    again, longer = make_sequence(model, prompt, 10), make_sequence(model, prompt, 10, answer.tokens[:8])
    whole, rest = run(model, [again, longer])
    assert (whole, rest.logprobs) == (answer, answer.logprobs[8:])
    assert (again.cached_tokens, longer.cached_tokens) == (32, 42)


def test_rejected_drafts_leave_no_trace_in_the_state(hybrid, monkeypatch):
    _, model = hybrid
    monkeypatch.setattr(model.copier, "depth", 1)  # A draft needs the last token.
    answer, sequence, steps = generate(model, PROMPT[200:210], 12), make_sequence(model, PROMPT[200:210], 12), []

    def draft():
        steps.append(None)
        sequence.draft = [*answer.tokens[len(sequence.key.tokens) :][:2], 5, 6]

    assert run(model, [sequence], draft) == [answer]
    assert len(steps) < 7
