"""Back ends, and the choice between them. Each is imported only when it is chosen."""

import platform
from collections.abc import Callable, Sequence
from pathlib import Path

from ...common.errors import Diagnosis
from ...common.host import usable_cores
from ...common.lifecycle.reporter import Reporter
from ...common.packages import need
from ...common.settings.worker import WorkerSettings
from ..cache.spec import CacheSpec
from .cache_layout import unpadded_block_bytes
from .cpu import native
from .cuda import driver
from .dtypes import BFLOAT16, DType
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
    if kernels := check_cpu_backend(settings):
        from .cpu.backend import CpuBackend

        return lambda dtype: CpuBackend(dtype, *kernels, threads, _rounds_inputs(settings, dtype, reporter))
    if settings.backend != "reference":
        because, fix = _why_no_kernels()
        reporter.notice(
            f"Using the reference back end, because {because}. It is several times slower, and its answers may depend "
            f"on the batch. To change that, {fix}.",
            "warning",
        )
    return _reference(threads)


def check_cpu_backend(settings: WorkerSettings) -> tuple[str, Path] | None:
    """The instruction set and the library of the kernels that would run, or None for the reference back end."""
    kernels = _find_kernels(settings)
    has_bfloat_dot = kernels and kernels[0] == "avx512" and "avx512_bf16" in native.processor_flags()
    if settings.cpu_activations == "bfloat16" and not has_bfloat_dot:
        because = "it needs the cpu back end's AVX-512 kernels, on a processor that has AVX512-BF16"
        raise _refusal("--cpu-activations bfloat16", because, "leave it out")
    return kernels


def _rounds_inputs(settings: WorkerSettings, dtype: DType, reporter: Reporter) -> bool:
    if settings.cpu_activations != "bfloat16":
        return False
    if dtype is not BFLOAT16:
        reporter.notice(f"--cpu-activations bfloat16 has no effect, because the weights are held in {dtype.name}.")
    elif settings.quantization:
        reporter.notice("--cpu-activations bfloat16 has no effect on the matrices that are quantized.")
    return dtype is BFLOAT16


def _find_kernels(settings: WorkerSettings) -> tuple[str, Path] | None:
    if (threads := settings.cpu_threads or 0) > _MAX_THREADS:
        raise _refusal(f"--cpu-threads {threads}", f"the limit is {_MAX_THREADS}", "leave it out, for one a core")
    supported, wanted = native.supported_instruction_sets(), settings.cpu_instructions
    if settings.backend == "reference":
        if wanted != "auto":
            raise _refusal("--cpu-instructions", "it applies only to the cpu back end", "leave it out")
    elif wanted != "auto" and wanted not in supported:
        because = f"this processor has {' and '.join(supported) or 'none of the instruction sets'}"
        raise _refusal(f"--cpu-instructions {wanted}", because, "leave it out")
    else:
        for name in supported if wanted == "auto" else [wanted]:
            if library := native.find_library(name):
                return name, library
        if settings.backend == "cpu" or wanted != "auto":
            raise _refusal("the cpu back end", *_why_no_kernels())
    need("torch", "the reference back end")
    return None


def block_sizer(settings: WorkerSettings, dtype: DType, on_gpu: bool) -> Callable[[Sequence[CacheSpec]], int]:
    """`Backend.block_bytes` of the back end that would be chosen, without importing torch."""
    if not on_gpu and (kernels := check_cpu_backend(settings)):
        from .cpu.backend import CpuBackend

        return CpuBackend(dtype, *kernels, threads=1).block_bytes
    return lambda specs: unpadded_block_bytes(specs, dtype.size)


def look_for_wanted_gpu(settings: WorkerSettings) -> driver.Found:
    """A flag that belongs to one device chooses it."""
    for_gpu, for_cpu = _flags_by_device(settings)
    found = driver.Found(False) if for_cpu else driver.look_for_gpu()
    if for_gpu and not found.present:
        raise _refusal(for_gpu[0], found.why_not, "check that nvidia-smi works here; a container needs --gpus")
    return found


def _why_no_kernels() -> tuple[str, str]:
    if native.supported_instruction_sets():
        fix = "install a C++ compiler (g++ or clang++) and install Tokenyard again, with pip's --no-cache-dir"
        return "the CPU kernels were not compiled when Tokenyard was installed", fix
    because = f"the CPU kernels need NEON, or Linux and AVX2, and this is {platform.system()} {platform.machine()}"
    return because, "use another machine, or --backend reference"


def _flags_by_device(settings: WorkerSettings) -> tuple[list[str], list[str]]:
    for_gpu = [f"--{name} cuda" for name in ("device", "backend") if getattr(settings, name) == "cuda"]
    for_cpu = [f"--{name} cpu" for name in ("device", "backend") if getattr(settings, name) == "cpu"]
    for_cpu += ["--cpu-threads"] * bool(settings.cpu_threads)
    for_cpu += ["--cpu-instructions"] * (settings.cpu_instructions != "auto")
    for_cpu += ["--cpu-activations"] * (settings.cpu_activations != "float32")
    if for_gpu and for_cpu:
        raise _refusal(f"{for_gpu[0]} with {for_cpu[0]}", "one asks for a GPU, and one for the CPU", "leave one out")
    return for_gpu, for_cpu


def _gpu_backend(settings: WorkerSettings, reporter: Reporter, index: int) -> MakeBackend | None:
    """None means the CPU."""
    if not (found := look_for_wanted_gpu(settings)).present:
        if found.surprising:
            reporter.notice(f"Running on the CPU, because {found.why_not}.")
        return None

    need("torch", "the GPU")
    from .cuda import gpu
    from .cuda.backend import CudaBackend

    try:
        device = gpu.open_gpu(index)
    except gpu.NoGpuSupport as error:
        if "cuda" in (settings.device, settings.backend):
            raise
        reporter.notice(
            f"Running on the CPU, because {error.message.because}. To use the GPU, {error.message.fix}.", "warning"
        )
        return None
    return lambda dtype: CudaBackend(dtype, device, settings, reporter)


def _reference(threads: int) -> MakeBackend:
    import torch

    from .reference.backend import ReferenceBackend
    from .reference.device import Device

    torch.set_num_threads(threads)
    return lambda dtype: ReferenceBackend(dtype, Device())


def _refusal(what: str, because: str, fix: str) -> Diagnosis:
    return Diagnosis(f"cannot use {what}", where="choosing a back end", because=because, fix=fix)
