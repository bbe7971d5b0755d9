"""The sampler passes the tests of every other back end's, and a few at the sizes where it takes many warps."""

import numpy as np
import pytest

from tests.support.sampler import Sampler, make_backend
from tests.worker.backends import test_sampling as common
from tokenyard.worker.backends.dtypes import BFLOAT16

globals().update({name: test for name, test in vars(common).items() if name.startswith("test_")})


@pytest.fixture
def backend(gpu):
    backend = make_backend(BFLOAT16, device="cuda", enforce_eager=True)
    assert not backend.fallbacks
    return backend


@pytest.fixture
def native(backend):
    return backend


def test_a_large_vocabulary(backend):
    logits = np.random.default_rng(1).normal(0, 3, (1, 50257)).astype(np.float32)
    biases = dict.fromkeys(range(0, 50257, 50), 4.0)
    cases = [{}, {"top_k": 40}, {"top_k": 3000, "top_p": 0.5}, {"top_p": 0.05, "logit_bias": biases, "logprobs": 20}]
    samplings = [case | {"seed": seed} for seed, case in enumerate(cases)]
    ours, theirs = (Sampler(each, logits).sample(samplings) for each in (backend, make_backend(backend="reference")))
    assert [(token, logprobs.top_ids) for token, logprobs in ours] == [(t, logprobs.top_ids) for t, logprobs in theirs]
    assert ours[-1][1].top_values == pytest.approx(theirs[-1][1].top_values, abs=1e-4)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_row_that_is_not_finite_fails(backend, bad):
    logits = np.zeros((1, 700), np.float32)
    logits[0, 699] = bad
    assert Sampler(backend, logits).tokens([{}, {"temperature": 0}], vocab_size=600) == [-1, -1]
