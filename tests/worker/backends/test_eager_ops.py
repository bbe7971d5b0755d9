"""The CPU kernels that run beside the step loop, against torch, on sizes that fill no vector, panel or task."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenyard.worker.backends.cpu import native
from tokenyard.worker.backends.cpu.backend import CpuBackend
from tokenyard.worker.backends.dtypes import FLOAT32
from tokenyard.worker.backends.ops import Activation
from tokenyard.worker.backends.reference.device import Device
from tokenyard.worker.backends.reference.ops import TorchOps

THEIRS = TorchOps(Device(), torch.float32)
SIZES = st.sampled_from([1, 18, 64, 72, 88, 128])


@pytest.fixture(scope="module", params=native.supported_instruction_sets())
def runner(request):
    return CpuBackend(FLOAT32, request.param, native.find_library(request.param), threads=2).new_eager_runner()


def random(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@settings(max_examples=30)
@given(
    st.integers(1, 200),
    st.integers(1, 300),
    st.integers(1, 3),
    SIZES,
    st.booleans(),
)
def test_attention(runner, queries, keys, heads, size, is_sharp):
    q, k, v = (random(rows, heads * size, seed=seed) for seed, rows in enumerate((queries, keys, keys)))
    q *= 60 if is_sharp else 1  # Scores whose exponentials would overflow.
    expected = THEIRS.attend_all(*(torch.from_numpy(each).double() for each in (q, k, v)), heads)
    ours = runner.ops.attend_all(*map(runner.as_activations, (q, k, v)), heads)
    np.testing.assert_allclose(runner.as_array(ours), expected, atol=5e-4 if is_sharp else 1e-5)


@pytest.mark.parametrize("kind", Activation)
def test_activations(runner, kind):
    values = np.float32([[*np.linspace(-12, 12, 995), -1e4, -200, 0, 200, 1e4, 3]])
    for times in (None, random(*values.shape)):
        x = runner.as_activations(values).recorder.new_buffer(values.shape[1])
        runner.as_array(x)[:] = values
        expected = THEIRS.activate(torch.from_numpy(values).double(), kind) * torch.tensor(
            1 if times is None else times
        )
        ours = runner.ops.activate(x, kind, None if times is None else runner.as_activations(times))
        np.testing.assert_allclose(runner.as_array(ours), expected, atol=2e-6, rtol=2e-6)


@pytest.mark.parametrize("width", [3, 37, 768])
@pytest.mark.parametrize("has_bias", [False, True], ids=["rms", "layer"])
def test_norms(runner, width, has_bias):
    x, weight, bias = random(19, width) + 10, random(width, seed=1), random(width, seed=2) if has_bias else None
    expected = THEIRS.norm(*map(torch.from_numpy, (x, weight)), torch.from_numpy(bias) if has_bias else None, 0.01)
    ours = runner.ops.norm(runner.as_activations(x), weight, bias, 0.01)
    np.testing.assert_allclose(runner.as_array(ours), expected, atol=3e-5)


@pytest.mark.parametrize("width", [3, 37, 768])
def test_adding_and_scaling_are_exact(runner, width):
    x, y = random(19, width), random(19, width, seed=1)
    expected = (x + y) * np.float32(0.22)
    runner.ops.add(rows := runner.as_activations(x), runner.as_activations(y))
    runner.ops.scale(rows, 0.22)
    assert np.array_equal(x, expected)
