"""The towers' CPU kernels against torch, on sizes that fill no vector, panel or task."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenyard.worker.backends.cpu import native
from tokenyard.worker.backends.cpu.backend import CpuBackend
from tokenyard.worker.backends.dtypes import FLOAT32
from tokenyard.worker.vision.cpu_ops import CpuOps, _new_rows
from tokenyard.worker.vision.ops import Activation
from tokenyard.worker.vision.torch_ops import TorchOps

THEIRS = TorchOps({}, torch.device("cpu"), torch.float32)
SIZES = st.sampled_from([1, 18, 64, 72, 88, 128])


@pytest.fixture(scope="module", params=native.supported_instruction_sets())
def backend(request):
    return CpuBackend(FLOAT32, request.param, native.find_library(request.param), threads=2)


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
def test_attention(backend, queries, keys, heads, size, is_sharp):
    q, k, v = (random(rows, heads * size, seed=seed) for seed, rows in enumerate((queries, keys, keys)))
    q *= 60 if is_sharp else 1  # Scores whose exponentials would overflow.
    expected = THEIRS.attend(*(torch.from_numpy(each).double() for each in (q, k, v)), heads)
    np.testing.assert_allclose(CpuOps({}, backend).attend(q, k, v, heads), expected, atol=5e-4 if is_sharp else 1e-5)


@pytest.mark.parametrize("kind", Activation)
def test_activations(backend, kind):
    values = np.float32([[*np.linspace(-12, 12, 995), -1e4, -200, 0, 200, 1e4, 3]])
    for times in (None, random(*values.shape)):
        (x := _new_rows(*values.shape))[:] = values
        expected = THEIRS.activate(torch.from_numpy(values).double(), kind) * torch.tensor(
            1 if times is None else times
        )
        np.testing.assert_allclose(CpuOps({}, backend).activate(x, kind, times), expected, atol=2e-6, rtol=2e-6)


@pytest.mark.parametrize("width", [3, 37, 768])
@pytest.mark.parametrize("names", [["vision.norm"], ["vision.norm", "vision.norm.bias"]], ids=["rms", "layer"])
def test_norms(backend, width, names):
    weights, x = {name: random(width, seed=len(name)) for name in names}, random(19, width) + 10
    theirs = TorchOps(
        {name: torch.from_numpy(each) for name, each in weights.items()}, torch.device("cpu"), torch.float32
    )
    expected = theirs.norm(torch.from_numpy(x), "norm", 0.01)
    np.testing.assert_allclose(CpuOps(weights, backend).norm(x, "norm", 0.01), expected, atol=3e-5)
