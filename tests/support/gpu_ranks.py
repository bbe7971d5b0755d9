"""Groups of ranks on GPUs: real ones, or the emulator's under the real cupy."""

import torch

from tests.emulator import nccl
from tests.support.engines import SILENT
from tests.support.programs import absent
from tests.support.ranks import ROOT, run_group
from tokenyard.common.settings.worker import WorkerSettings
from tokenyard.worker.backends import choose_backend
from tokenyard.worker.backends.dtypes import BFLOAT16


def connect(group):
    """For a job that has no model: a rank's back end and its communicator."""
    backend = choose_backend(WorkerSettings(device="cuda"), SILENT, group.local_rank.gpu)(BFLOAT16)
    return backend, group.connect(backend, reproducible=True, reporter=SILENT)


def python_with_cupy(cuda=13):
    python = ROOT / f".cache/cuda{cuda}/bin/python"
    if torch.version.cuda or not python.exists():
        absent("a torch without CUDA, and the cupy that `make test-cuda` installs")
    return python


def run_on_gpus(job, folder, parallel, real, env=None, cuda=13, prepare=nccl.install, **settings):
    """With too few cards, the ranks share one, as machines of their own."""
    ranks = parallel.get("tensor_parallel_size", 1) * parallel.get("pipeline_parallel_size", 1)
    settings, env = {"device": "cuda"} | settings, env or {}
    if real and ranks <= torch.cuda.device_count():
        return run_group(job, folder, parallel, env=lambda rank: env, **settings)
    if real:
        shared = env | {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        machines = parallel | {"nnodes": ranks}
        return run_group(job, folder, machines, env=lambda rank: shared | {"NCCL_HOSTID": f"host{rank}"}, **settings)
    python = python_with_cupy(cuda)
    env |= {"LD_PRELOAD": ""}  # The sanitizers see the kernels in other tests, and would double each rank's start.
    return run_group(job, folder, parallel, python=python, env=lambda rank: env, prepare=prepare, **settings)
