"""Masks, prompts' logprobs and images, with graphs and two steps in flight."""

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.rich_scenarios import REQUESTS, connect, one_by_one
from tests.worker.backends.cuda.test_models import load_on_gpu, never_waiting
from tests.worker.test_rich_requests import TIGHT, WIDTH, check_against_transformers, check_masks

SHAPE = {"hidden_size": WIDTH, "intermediate_size": 16, "head_dim": 64, "num_attention_heads": 2}
SETTINGS = {"dtype": "float16", "max_model_len": 96} | TIGHT | {"num_gpu_blocks_override": 6}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "Llama", num_key_value_heads=1, **SHAPE)


@pytest.fixture(scope="module")
def model(gpu, folder):
    return load_on_gpu(folder, **SETTINGS)


@pytest.fixture(scope="module")
def together(model):
    return connect(model, WIDTH).ask(*REQUESTS)


def test_they_match_transformers(folder, together):
    check_against_transformers(folder, together, 0.03)
    check_masks(together)


def test_a_preempted_batch_equals_each_alone(model, together):
    assert model.engine.scheduler.preemptions and one_by_one(model, WIDTH) == together


def test_a_step_with_features_never_waits(gpu, model, together, monkeypatch):
    """One token at a time, an image's rows look like decoding. Only the engine's own masks may wait."""
    runner, request = model.engine._runner, REQUESTS[7]
    launch = runner.launch

    def watched_launch(step, masks=None):
        made = masks and masks()
        with never_waiting(gpu):
            return launch(step, masks and (lambda: made))

    monkeypatch.setattr(runner, "launch", watched_launch)
    monkeypatch.setattr(model.engine.scheduler, "_max_step_tokens", 1)
    assert connect(model, WIDTH).ask(request) == [together[7]]
