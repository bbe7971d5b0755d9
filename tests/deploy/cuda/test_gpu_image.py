"""The GPU worker's image, as far as it goes without a GPU. Each case downloads about 3 GB."""

import shutil

import pytest

from tests.deploy import compose
from tests.deploy.containers import Network

LOAD_LIBRARIES = """
import torch
from cupy.cuda import nccl
from tokenyard.worker.backends.cuda import backend, compiler, gpu
print(torch.version.cuda.partition(".")[0], compiler.nvrtc_version()[0], nccl.get_version() > 0)
"""


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("cuda", [12, 13])
def test_it_installs_one_cuda_and_also_serves_on_the_cpu(cuda, builder, built, tiny, processes, tmp_path):
    image = builder.build("worker-cuda", EXTRA=f"cuda{cuda}")
    done = image.run("python", "-I", "-c", LOAD_LIBRARIES)
    assert done.stdout.split() == [str(cuda), str(cuda), "True"], done.stderr

    services = compose.read_services(compose.GPU, MODEL=str(tiny), WORKER_ARGS="--device=cpu --backend=reference")
    network = Network(processes, built | {"worker-cuda": image}, tmp_path)
    network.start(compose.containers_of(services))
    assert (
        network.front("router", 8000, 50051).complete(prompt="Oak", ignore_eos=True)["usage"]["completion_tokens"] == 16
    )
    shutil.rmtree(image.root)
