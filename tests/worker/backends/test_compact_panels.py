"""Compact bfloat16 panels must give the very bits that plain ones give."""

import ctypes

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tokenyard.worker.backends.cpu import native
from tokenyard.worker.backends.cpu.backend import CpuBackend
from tokenyard.worker.backends.cpu.recording import Program
from tokenyard.worker.backends.dtypes import BFLOAT16, RawArray


@pytest.fixture(scope="module", params=native.supported_instruction_sets())
def backend(request):
    return CpuBackend(BFLOAT16, request.param, native.find_library(request.param), threads=2)


def bell_curve(rng, shape, scale=0.1):
    return (rng.normal(0, scale, shape).astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)


def make(backend, weights, gated=False, compact=True):
    matrix = backend.new_matrix(weights.shape, gated)
    if not compact:
        matrix.compact = None
    backend.write_rows(matrix, 0, RawArray(weights, BFLOAT16))
    return matrix


def flags(matrix):
    return list(ctypes.string_at(matrix.compact, -(-matrix.outputs // native.PANEL)))


def multiply(backend, matrix, x):
    width, count = matrix.outputs >> matrix.gated, ctypes.c_int32(len(x))
    out, program = np.zeros((len(x), width + native.PANEL), np.float32), Program(backend.kernels)
    operands = [
        native.Rows(array.ctypes.data, ctypes.addressof(count), columns, array.shape[1], 1)
        for array, columns in ((out, width), (x, matrix.inputs))
    ]
    program.record("linear", *operands, matrix, None, None, native.Gating(), 0)
    program.run()
    return out[:, :width]


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    seed=st.integers(0, 1 << 30),
    width=st.integers(1, 70) | st.just(300),
    inputs=st.sampled_from([3, 8, 62, 64, 196, 800]),
    rows=st.sampled_from([1, 2, 3, 4, 5, 8, 9, 13, 17, 23, 25, 40]),
    gated=st.booleans(),
    scale=st.sampled_from([0, 1e-37, 0.02, 1e4]),
    outliers=st.sampled_from([0, 0.002, 0.01, 1]),
)
def test_products_have_the_same_bits_however_rows_were_written(
    backend, seed, width, inputs, rows, gated, scale, outliers
):
    rng, shape = np.random.default_rng(seed), (width << gated, inputs)
    weights = np.where(
        rng.random(shape) < outliers, rng.integers(0, 0x5000, shape, np.uint16), bell_curve(rng, shape, scale)
    )
    matrix = make(backend, bell_curve(rng, shape), gated)
    cuts = sorted({0, *rng.integers(0, shape[0], 3).tolist(), shape[0]})
    for index in rng.permutation(len(cuts) - 1):
        backend.write_rows(matrix, cuts[index], RawArray(weights[cuts[index] : cuts[index + 1]], BFLOAT16))
    x, plain = rng.normal(size=(rows, inputs)).astype(np.float32), make(backend, weights, gated, compact=False)
    assert multiply(backend, matrix, x).tobytes() == multiply(backend, plain, x).tobytes()


def test_every_finite_value_comes_back(backend):
    values = np.arange(1 << 16, dtype=np.uint16)
    weights = np.where(values & 0x7F80 == 0x7F80, values - 128, values).repeat(8).reshape(-1, 64)
    matrix = make(backend, weights)
    assert all(flags(matrix))
    assert np.array_equal(
        multiply(backend, matrix, np.eye(64, dtype=np.float32)).T, RawArray(weights, BFLOAT16).to_float32()
    )


@pytest.mark.parametrize("gated", [False, True])
def test_usual_weights_are_made_compact_despite_an_outlier_and_scattered_ones_are_not(backend, gated):
    rng = np.random.default_rng(0)
    weights = bell_curve(rng, (128, 512))
    weights[0, 7] = 0x4400  # 512
    assert flags(make(backend, weights, gated)) == [1] * 4
    assert flags(make(backend, rng.integers(0, 0x7F00, weights.shape, np.uint16), gated)) == [0] * 4
