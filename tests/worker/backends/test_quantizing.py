"""The recipes of --quantization: how near they come, and that the CPU kernels give torch's very bits."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.quantized import rounded_by
from tokenyard.worker.backends.cpu import native
from tokenyard.worker.backends.cpu.backend import CpuBackend
from tokenyard.worker.backends.dtypes import BFLOAT16, DTYPES, RawArray
from tokenyard.worker.backends.quantizing import FP8, INT4, INT8
from tokenyard.worker.backends.reference.quantizing import quantize


@pytest.fixture(scope="module", params=native.supported_instruction_sets())
def backend(request):
    return CpuBackend(BFLOAT16, request.param, native.find_library(request.param), threads=2)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.sampled_from([FP8, INT8, INT4]),
    st.sampled_from(list(DTYPES.values())),
    st.integers(1, 70),
    st.sampled_from([0, 1e-20, 1e-6, 0.02, 30]),
    st.sampled_from([0, 5]),
    st.integers(0, 1 << 32),
)
def test_the_kernels_give_the_bits_that_torch_does(backend, recipe, dtype, count, size, offset, seed):
    rows = RawArray.of((np.random.default_rng(seed).standard_t(4, (count, 192)) + offset) * size, dtype)
    expected = quantize(torch.from_numpy(rows.to_float32()), recipe)
    assert all(map(np.array_equal, backend.quantize(rows, recipe), expected))


@pytest.mark.parametrize(("recipe", "least", "most"), [(INT4, -8, 7), (INT8, -127, 127)], ids=["int4", "int8"])
def test_integers_come_nearer_than_with_a_scale_for_the_largest_of_each_32(recipe, least, most):
    """That is how GGUF's Q4_0 and Q8_0 spend the same bits."""
    weights = torch.randn((200, 256), generator=torch.Generator().manual_seed(0))
    groups = weights.view(-1, 32)
    scales = groups.take_along_dim(groups.abs().argmax(1, keepdim=True), 1) / least
    symmetric = ((groups / scales).round().clamp(least, most) * scales).view(weights.shape)
    assert (rounded_by(recipe, weights) - weights).norm() < (symmetric - weights).norm()


def test_an_8_bit_float_keeps_four_bits_of_each_weight_whatever_its_rows_size():
    weights = torch.linspace(0.001, 1, 96) * torch.tensor([[1e-6], [-1], [900]])
    assert (rounded_by(FP8, weights) / weights - 1).abs().max() <= 2**-4
