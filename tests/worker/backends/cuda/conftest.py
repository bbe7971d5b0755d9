"""These tests run on the emulator, or, with --gpu, on a real card."""

import pytest

from tests.emulator.gpu import EmulatedGpu
from tests.support.kernels import Bench
from tokenyard.worker.backends.cuda import gpu as real
from tokenyard.worker.backends.dtypes import BFLOAT16, FLOAT16


@pytest.fixture(scope="module")
def gpu(request):
    """It is also what a back end opens."""
    if request.config.getoption("--gpu"):
        yield real.open_gpu(0)
        return
    with pytest.MonkeyPatch.context() as patch:
        yield EmulatedGpu().install(patch.setattr)


@pytest.fixture
def emulator(request, monkeypatch):
    """A new one, for a test to change."""
    if request.config.getoption("--gpu"):
        pytest.skip("needs the emulator")
    return EmulatedGpu().install(monkeypatch.setattr)


@pytest.fixture(scope="module", params=[BFLOAT16, FLOAT16], ids=lambda dtype: dtype.name)
def bench(request, gpu):
    return Bench(gpu, request.param)
