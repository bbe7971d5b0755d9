"""Back ends, and the choice between them. Each is imported only when it is chosen."""

import importlib.util
import platform
from collections.abc import Callable

from ...common.errors import Diagnosis
from ...common.host import usable_cores
from ...common.reporter import Reporter
from ...common.settings import WorkerSettings
from ..dtypes import DType
from .cpu import native
from .cuda import driver
from .interface import Backend

MakeBackend = Callable[[DType], Backend]
_MAX_THREADS = 1024


def choose_backend(settings: WorkerSettings, reporter: Reporter, gpu_index: int = 0, sharers: int = 1) -> MakeBackend:
    """Decide before the checkpoint is fetched, which is what settles the weights' type.

    `sharers` is how many processes divide this machine's cores.
    """
    if on_gpu := _gpu_backend(settings, reporter, gpu_index):
        return on_gpu
    threads = settings.cpu_threads or max(1, usable_cores() // sharers)
    if threads > _MAX_THREADS:
        raise _refusal(f"--cpu-threads {threads}", f"the limit is {_MAX_THREADS}", "leave it out, for one a core")
    if settings.backend == "reference":
        if settings.cpu_instructions != "auto":
            raise _refusal("--cpu-instructions", "it applies only to the cpu back end", "leave it out")
        return _reference(threads)

    supported, wanted = native.supported_instruction_sets(), settings.cpu_instructions
    if wanted != "auto" and wanted not in supported:
        because = f"this processor has {' and '.join(supported) or 'none of the instruction sets'}"
        raise _refusal(f"--cpu-instructions {wanted}", because, "leave it out")
    for name in supported if wanted == "auto" else [wanted]:
        if library := native.find_library(name):
            from .cpu.backend import CpuBackend

            return lambda dtype: CpuBackend(dtype, name, library, threads)

    if supported:
        because = "the CPU kernels were not compiled when Tokenyard was installed"
        fix = "install a C++ compiler (g++ or clang++) and install Tokenyard again, with pip's --no-cache-dir"
    else:
        because = f"the CPU kernels need NEON, or Linux and AVX2, and this is {platform.system()} {platform.machine()}"
        fix = "use another machine, or --backend reference"
    if settings.backend == "cpu" or wanted != "auto":
        raise _refusal("the cpu back end", because, fix)
    reporter.notice(
        f"Using the reference back end, because {because}. It is several times slower, and its answers may depend on "
        f"the batch. To change that, {fix}."
    )
    return _reference(threads)


def count_gpus(settings: WorkerSettings) -> int | None:
    """None if they will not be used, or if only torch can tell."""
    return None if _flags_by_device(settings)[1] else driver.look_for_gpu().gpus


def _flags_by_device(settings: WorkerSettings) -> tuple[list[str], list[str]]:
    for_gpu = [f"--{name} cuda" for name in ("device", "backend") if getattr(settings, name) == "cuda"]
    for_cpu = [f"--{name} cpu" for name in ("device", "backend") if getattr(settings, name) == "cpu"]
    for_cpu += ["--cpu-threads"] * bool(settings.cpu_threads)
    for_cpu += ["--cpu-instructions"] * (settings.cpu_instructions != "auto")
    if for_gpu and for_cpu:
        raise _refusal(f"{for_gpu[0]} with {for_cpu[0]}", "one asks for a GPU, and one for the CPU", "leave one out")
    return for_gpu, for_cpu


def _gpu_backend(settings: WorkerSettings, reporter: Reporter, index: int) -> MakeBackend | None:
    """None means the CPU. A flag that belongs to one device chooses it."""
    for_gpu, for_cpu = _flags_by_device(settings)
    if for_cpu:
        return None
    found = driver.look_for_gpu()
    if not found.present:
        if for_gpu:
            raise _refusal(for_gpu[0], found.why_not, "check that nvidia-smi works here; a container needs --gpus")
        if found.surprising:
            reporter.notice(f"Running on the CPU, because {found.why_not}.")
        return None

    need_torch("the GPU")
    from .cuda import gpu
    from .cuda.backend import CudaBackend

    try:
        device = gpu.open_gpu(index)
    except gpu.NoGpuSupport as error:
        if for_gpu:
            raise
        reporter.notice(f"Running on the CPU, because {error.message.because}. To use the GPU, {error.message.fix}.")
        return None
    return lambda dtype: CudaBackend(dtype, device, settings, reporter)


def need_torch(what: str) -> None:
    """The CPU worker's image has none."""
    if importlib.util.find_spec("torch") is None:
        raise _refusal(what, "it needs torch, which is not installed", "install torch, or use the worker-cuda image")


def _reference(threads: int) -> MakeBackend:
    need_torch("the reference back end")
    import torch

    from .reference.backend import ReferenceBackend
    from .reference.device import Device

    torch.set_num_threads(threads)
    return lambda dtype: ReferenceBackend(dtype, Device())


def _refusal(what: str, because: str, fix: str) -> Diagnosis:
    return Diagnosis(f"cannot use {what}", where="choosing a back end", because=because, fix=fix)
