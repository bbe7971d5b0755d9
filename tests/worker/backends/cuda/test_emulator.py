"""The emulator's checks can fail."""

import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch

from tests.emulator import build
from tests.emulator.gpu import Fault
from tests.support.kernels import Bench, same_bits
from tests.support.programs import absent
from tests.support.sampler import Sampler
from tokenyard.worker.backends.adapters import AdaptedRows, AdapterStack
from tokenyard.worker.backends.cuda.linears import Product
from tokenyard.worker.backends.cuda.programs import Tile, sources
from tokenyard.worker.backends.dtypes import BFLOAT16, FLOAT16
from tokenyard.worker.backends.encoders import EncoderAttention
from tokenyard.worker.backends.slot_table import ADAPTER_SLOT


def linear(bench):
    """With five slices, so that the last copy goes to the stage where the sums then lie."""
    return bench.multiply(Tile(64, 64, 128, 2, 2, 3), Product(bench.random(64, 600)), bench.random(64, 600))


def attention(bench):
    """Blocks run one at a time, so the first takes several units."""
    layer, batch = bench.attention((0, 2), 64), bench.batch([(0, 100, 128)])
    return bench.ours.attend(bench.random(128, 4 * 64), layer, bench.cache(layer, {0: 228}), batch)


def sampling(bench):
    logits = np.random.default_rng(0).normal(0, 1, (1, 2000)).astype(np.float32)
    likeliest = np.argsort(-logits[0])[:60].tolist()
    settings = {"top_k": 9, "logit_bias": dict.fromkeys(likeliest[:50], 2.5), "frequency_penalty": 2}
    samplings = [settings | {"seed": seed} for seed in range(16)] + [{"temperature": 0, "logit_bias": {100: 50}}]
    return torch.tensor(Sampler(bench.ours, logits).tokens(samplings, answer=likeliest))


def experts(bench):
    """With enough pairs and experts for several warps."""
    matrix, routes = bench.composite(None, 8, 512, experts=range(70)), bench.routes(200, 70, 2)
    return bench.ours.mixed_linear(bench.random(200, 512), matrix, None, routes)


def encoder_attention(bench):
    """Two sequences share a block, and the second has three tiles of keys."""
    batch = bench.batch([(0, 0, 20), (1, 0, 140)])
    return bench.ours.attend_within(bench.random(160, 3 * 64), EncoderAttention(1, 64, 0), batch)


def adapters(bench):
    batch, y = bench.batch([(0, 0, 16)]), bench.random(16, 32)
    batch.table[0, ADAPTER_SLOT] = 0
    tables = torch.tensor([[0.0, 0], [32, 0]]), torch.tensor([[[16.0, 0, 0, 0]]]), *torch.zeros(2, 1, 32)
    stack = AdapterStack((0, 32), *tables, bench.random(1, 1, 16, 512), bench.random(1, 32, 16).mT)
    bench.ours.adapt(y, bench.random(16, 512), stack, AdaptedRows.EVERY, batch)
    return y


WORK = {
    "adapters.cu": adapters,
    "encoder_attention.cu": encoder_attention,
    "experts.cu": experts,
    "linear.cu": linear,
    "attention.cu": attention,
    "sampling.cu": sampling,
    "common.cuh": sampling,
}
ORDERING = [
    pytest.param(name, found.span(), id=f"{name}:{text[: found.start()].count(chr(10)) + 1}")
    for name, text in sources().items()
    if name != "peer_sum.cu"  # Its barriers order what other processes see.
    for found in re.finditer(r"__syncthreads\(\);|wait_for_copies<.*>\(\);", text)
]


def outcomes(emulator, work):
    for backwards in (False, True):
        emulator.backwards = iter(lambda backwards=backwards: backwards, None)
        yield work(Bench(emulator, BFLOAT16))


@pytest.mark.parametrize(("filename", "span"), ORDERING)
def test_every_barrier_and_wait_is_missed_when_it_is_removed(emulator, filename, span):
    forwards, backwards = outcomes(emulator, WORK[filename])
    assert same_bits(forwards, backwards)
    emulator.sources[filename] = sources()[filename][: span[0]] + sources()[filename][span[1] :]

    def status_of_a_child():
        """What it reads too early can be an index, and the sanitizers end the process."""
        if (child := os.fork()) == 0:
            try:
                os.close(2)
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(90)
                torch.set_num_threads(1)  # OpenMP's threads did not come along.
                os._exit(int(not all(same_bits(each, forwards) for each in outcomes(emulator, WORK[filename]))))
            except Fault:
                os._exit(1)
            finally:
                os._exit(0)
        return os.waitpid(child, 0)[1]

    if (status := status_of_a_child()) == signal.SIGALRM:  # Now and then, another thread held a lock at the fork.
        status = status_of_a_child()
    assert status not in (0, signal.SIGALRM)


def test_lanes_that_diverge_at_a_shuffle_are_a_fault(emulator):
    emulator.sources["common.cuh"] = sources()["common.cuh"].replace(
        "  value = reduce_l", "  if (lane()) value = reduce_l"
    )
    with pytest.raises(Fault, match="diverged"):
        sampling(Bench(emulator, BFLOAT16))


def test_the_sanitizers_see_a_read_past_a_tensor(emulator):
    if not build.SANITIZED:
        absent("the sanitizers, which `make test-cuda` sets up")
    code = """
from tests.emulator.gpu import EmulatedGpu
from tests.support.kernels import Bench
from tokenyard.worker.backends.dtypes import BFLOAT16
bench = Bench(EmulatedGpu(), BFLOAT16)
bench.ours.add_norm(bench.floats(1, 64), bench.random(1, 56), bench.floats(64), 1e-5)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode and "heap-buffer-overflow" in done.stderr and "add_norm" in done.stderr


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16], ids=lambda dtype: dtype.name)
def test_every_element_is_widened_and_narrowed_as_torch_does_it(emulator, dtype):
    bench = Bench(emulator, dtype)
    table = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(bench.element)[None].repeat(50, 1)
    batch = bench.batch([(0, 0, 1)])
    torch.testing.assert_close(bench.ours.embed(table, batch), table[:1].float(), rtol=0, atol=0, equal_nan=True)
    values = bench.floats(8192) * torch.logspace(-9, 6, 8192)
    assert same_bits(bench.ours.add_norm(torch.ones(1, 8192), None, values, 0.0)[0], values.to(bench.element))


def test_a_launch_refuses_a_tensor_of_the_wrong_type_or_layout(emulator):
    bench = Bench(emulator, BFLOAT16)
    for weight in (bench.random(8), bench.floats(16)[::2]):
        with pytest.raises(TypeError, match=r"weight as contiguous torch\.float32"):
            bench.ours.add_norm(bench.floats(1, 8), None, weight, 1e-5)
