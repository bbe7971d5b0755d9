import collections

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from tests.support.engines import BACKENDS, NATIVE
from tests.support.sampler import Sampler, make_backend

LOGITS = np.random.default_rng(0).normal(0, 2, (3, 1003)).astype(np.float32)
FEW = np.array([[2.0, -1.0, 1.5, 0.5, 3.0, 0.0, -0.5, 2.5, 1.0]], np.float32)
WARPERS = {
    "temperature": transformers.TemperatureLogitsWarper,
    "min_p": transformers.MinPLogitsWarper,
    "top_k": transformers.TopKLogitsWarper,
    "top_p": transformers.TopPLogitsWarper,
}


@pytest.fixture(params=BACKENDS)
def backend(request):
    return make_backend(**request.param)


@pytest.fixture(params=NATIVE)
def native(request):
    return make_backend(**request.param)


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.0},
        {"temperature": 0.5},
        {"top_k": 3},
        {"top_p": 0.7},
        {"min_p": 0.2},
        {"temperature": 2.0, "min_p": 0.2, "top_k": 6, "top_p": 0.8},
    ],
    ids=str,
)
def test_tokens_follow_the_distribution_that_transformers_gives(backend, settings):
    scores, draws = torch.from_numpy(FEW), 4000
    for name, warper in WARPERS.items():
        scores = warper(settings[name])(None, scores) if name in settings else scores
    expected = scores.softmax(-1)[0].numpy() * draws
    seen = np.bincount(Sampler(backend, FEW).tokens([{**settings, "seed": s} for s in range(draws)]), minlength=9)
    assert ((seen > 0) == (expected > 0)).all()
    assert (np.abs(seen - expected) <= 4 * np.sqrt(expected)).all()


def test_noise_differs_between_positions(backend):
    sampler = Sampler(backend, np.zeros((1, 1000), np.float32))
    assert len({sampler.tokens([{"seed": 1}], answer=[0] * length)[0] for length in range(30)}) > 25


@pytest.mark.parametrize(
    ("settings", "token"),
    [
        ({}, 4),
        ({"logit_bias": {1: 4.1}}, 1),
        ({"logit_bias": {4: -100, 7: -100}}, 0),
        ({"allowed_token_ids": [1, 5]}, 5),
        ({"frequency_penalty": 0.2}, 4),  # 3 - 2 * 0.2 is still above 2.5,
        ({"frequency_penalty": 0.3}, 7),  # and 3 - 2 * 0.3 is not.
        ({"presence_penalty": 0.3}, 4),
        ({"presence_penalty": 2}, 7),  # Token 7 is only in the prompt.
        ({"repetition_penalty": 1.6}, 0),  # This one counts the prompt too.
        ({"repetition_penalty": 1.5, "allowed_token_ids": [1, 6], "logit_bias": {1: 0.4}}, 1),  # -0.6 > -0.5 * 1.5
        ({"repetition_penalty": 1e-38, "temperature": 1, "allowed_token_ids": [4, 5]}, 4),
        ({"temperature": 1e30, "top_k": 1}, 4),
        ({"temperature": 1, "top_p": 1e-30}, 4),
        ({"temperature": 1, "min_p": 1}, 4),
        ({"temperature": 1e-30}, 4),
    ],
    ids=str,
)
def test_biases_penalties_and_extremes(backend, settings, token):
    assert Sampler(backend, FEW).tokens([{"temperature": 0, **settings}], prompt=[7, 6], answer=[4, 4]) == [token]


def test_ties_go_to_the_lowest_id_when_greedy_and_stay_together_at_a_cut(backend):
    sampler = Sampler(backend, np.array([[0, 5, 1, 5, 5]], np.float32))
    assert sampler.tokens([{"temperature": 0}]) == [1]
    assert collections.Counter(sampler.tokens([{"top_k": 2, "seed": seed} for seed in range(200)])).keys() == {1, 3, 4}


def test_logprobs_are_the_models_own_and_spare_rows_are_never_offered(backend):
    expected = torch.from_numpy(LOGITS[0]).log_softmax(0)
    assert expected.argmax() >= 100
    settings = {"temperature": 3, "logit_bias": {9: 5}, "logprobs": 20}
    for token, logprobs in Sampler(backend, LOGITS).sample([settings | {"seed": s} for s in range(50)], vocab_size=100):
        assert token < 100 and logprobs.chosen == pytest.approx(expected[token].item(), abs=1e-5)
        assert logprobs.top_ids == expected[:100].topk(20).indices.tolist()
        assert logprobs.top_values == pytest.approx(expected[logprobs.top_ids].tolist(), abs=1e-5)


TOKEN = st.integers(0, 1002)
SETTINGS = st.fixed_dictionaries(
    {"seed": st.integers(-(2**63), 2**63 - 1)},
    optional={
        "temperature": st.sampled_from([0, 0.1, 0.7, 1, 5]),
        "top_k": st.integers(-1, 1100),
        "top_p": st.floats(0.01, 1),
        "min_p": st.floats(0, 1),
        "presence_penalty": st.floats(-2, 2),
        "frequency_penalty": st.floats(-2, 2),
        "repetition_penalty": st.floats(0.1, 3),
        "logit_bias": st.dictionaries(TOKEN, st.floats(-100, 100), max_size=5),
        "allowed_token_ids": st.lists(TOKEN, max_size=50),
    },
)


def test_the_kernel_draws_the_tokens_of_the_reference(native):
    ours, reference = Sampler(native, LOGITS), Sampler(make_backend(backend="reference"), LOGITS)
    likely = st.sampled_from(np.argsort(-LOGITS)[:, :5].ravel().tolist())

    @given(
        st.lists(SETTINGS, min_size=1, max_size=8),
        st.lists(likely, min_size=1, max_size=9),
        st.lists(likely, max_size=30),
    )
    def check(samplings, prompt, answer):
        assert ours.tokens(samplings, prompt=prompt, answer=answer) == reference.tokens(
            samplings, prompt=prompt, answer=answer
        )

    check()
