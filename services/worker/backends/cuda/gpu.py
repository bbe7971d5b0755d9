"""All that touches a real GPU: torch for memory, the stream and graphs, and cupy for kernels.

The tests' emulator replaces this class and nothing else, so it is kept small.
"""

import contextlib
import functools
import gc
import importlib.metadata
import itertools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ....common.errors import Diagnosis, brief
from ..interface import Memory
from ..reference.device import Device
from . import compiler, driver
from .packages import check_packages
from .programs import KernelError, Program

Work = Callable[[], object]
# A kernel, given its grid, its threads, its shared bytes, and the address of an array of pointers to its arguments.
Function = Callable[[tuple[int, int], int, int, int], None]

_USUAL_SHARED_BYTES = 48 << 10  # A kernel gets more only by asking.


class NoGpuSupport(Diagnosis):
    """There is a GPU, and torch was built without support for it."""


@functools.cache
def open_gpu(index: int, /) -> "Gpu":
    """There is one for each card, since each has a stream of its own."""
    found = driver.look_for_gpu()
    if not (torch.version.cuda if found.cuda else torch.version.hip):
        fix = f"install Tokenyard with its {found.extra} extra" if found.cuda else "install torch's build for ROCm"
        because = f"torch {torch.__version__} was built without support for this GPU"
        raise NoGpuSupport("cannot use the GPU", where="opening the GPU", because=because, fix=fix)
    if found.cuda and torch.version.cuda:
        installed = {(each.name or "").lower().replace("_", "-") for each in importlib.metadata.distributions()}
        check_packages(installed, int(torch.version.cuda.split(".")[0]), found.cuda, found.extra)
    if 0 < (count := torch.cuda.device_count()) <= index:
        because, fix = f"this rank needs GPU {index}, and {count} are visible", "use fewer ranks on this machine"
        raise Diagnosis("there are too few GPUs", where="opening the GPU", because=because, fix=fix)
    try:
        return Gpu(index)
    except RuntimeError as error:
        fix = f"check the card with nvidia-smi, and that Tokenyard is installed with its {found.extra} extra"
        raise Diagnosis("cannot use the GPU", where="opening the GPU", because=brief(error), fix=fix) from None


class Gpu(Device):
    """Belongs to the thread that made it. All work goes to one stream: not the default, so it can be captured."""

    def __init__(self, index: int) -> None:
        self.place, self.progress = torch.device("cuda", index), 0
        torch.cuda.set_device(index)
        torch.backends.cuda.enable_cudnn_sdp(False)  # It builds a plan for each new length of context.
        self._stream, self._copy_stream = torch.cuda.Stream(), torch.cuda.Stream()
        torch.cuda.set_stream(self._stream)
        # This makes the context current, and shows that torch has code for the card.
        torch.ones(1, device=self.place).item()
        properties = torch.cuda.get_device_properties(index)
        self.name: str = properties.name
        self.architecture = properties.gcnArchName if torch.version.hip else f"sm_{properties.major}{properties.minor}"
        self.multiprocessors: int = properties.multi_processor_count
        self.shared_bytes: int = getattr(properties, "shared_memory_per_block_optin", _USUAL_SHARED_BYTES)
        self._uuid, self._held, self._outside_torch = str(properties.uuid), 0, 0

    @property
    def stream(self) -> int:
        return int(self._stream.cuda_stream)

    def compiler_version(self) -> str:
        """Raises KernelError if none of our kernels can run here."""
        if not self.architecture.startswith("sm_"):
            raise KernelError("the kernels are for NVIDIA's cards")
        if int(self.architecture[3:]) < 80:
            raise KernelError(f"the kernels need sm_80 or later, and this card is {self.architecture}")
        return "nvrtc {}.{}".format(*compiler.nvrtc_version())

    def build(self, program: Program) -> Any:
        """Any thread may call this."""
        return compiler.cached_cubin(program, self.architecture)

    def load(self, built: Any, name: str, sizes: Sequence[int], shared_bytes: int) -> Function:
        """`sizes` are those of the kernel's parameters, which only the emulator can check."""
        return load_function(built, name, shared_bytes, self.stream)

    def split_sums(self, allowed: bool) -> None:
        """Whether cuBLAS may split a product's sums, for the whole process. Only cuBLASLt can be told not to."""
        torch.backends.cuda.preferred_blas_library("cublaslt")
        matmul = torch.backends.cuda.matmul
        matmul.allow_bf16_reduced_precision_reduction = matmul.allow_fp16_reduced_precision_reduction = (False, allowed)

    def multiply(self, x: Tensor, matrix: Tensor, out: Tensor) -> Tensor:
        """By cuBLAS. `out` has x's type, or float32."""
        if out.dtype is x.dtype:
            return torch.mm(x, matrix.T, out=out)
        return torch.mm(x, matrix.T, out_dtype=out.dtype, out=out)

    def new_shared_memory(self, size: int) -> tuple[int, str]:
        """Zeros that last as long as the process: their address, and a handle for other processes."""
        with _cuda_runtime(self.place.index) as runtime:
            runtime.memset(address := runtime.malloc(size), 0, size)
            runtime.deviceSynchronize()
            return address, runtime.ipcGetMemHandle(address).hex()

    def open_shared_memory(self, handle: str) -> int:
        with _cuda_runtime(self.place.index) as runtime:
            return int(runtime.ipcOpenMemHandle(bytes.fromhex(handle)))

    def new_host_word(self) -> Tensor:
        """A kernel that is running can read it, at the same address."""
        return torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=True)

    def upload(self, words: NDArray[np.int32]) -> Tensor:
        # torch keeps a pool of pinned buffers, and hands one out again only when its copy has ended.
        pinned = torch.empty(len(words), dtype=torch.int32, device="cpu", pin_memory=True)
        pinned.numpy()[:] = words
        return pinned.to(self.place, non_blocking=True)

    def download(self, words: Tensor) -> Callable[[], NDArray[np.int32]]:
        pinned = torch.empty(words.shape, dtype=torch.int32, device="cpu", pin_memory=True)
        pinned.copy_(words, non_blocking=True)
        copied = self._stream.record_event()

        def wait() -> NDArray[np.int32]:
            copied.synchronize()
            return pinned.numpy()

        return wait

    def new_host_bytes(self, size: int) -> NDArray[np.uint8]:
        with torch.cuda.device(self.place):  # Another thread would otherwise open the first card.
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True).numpy()

    def mark(self) -> Any:
        return self._stream.record_event()

    def wait_for(self, event: Any) -> None:
        self._stream.wait_event(event)

    def copy_beside(self, pairs: Sequence[tuple[Tensor, Tensor]], after: Any) -> Any:
        if after:
            self._copy_stream.wait_event(after)
        with torch.cuda.stream(self._copy_stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
        return self._copy_stream.record_event()

    def synchronize(self) -> None:
        self._stream.synchronize()

    def capture(self, works: Sequence[Work]) -> list[Work]:
        """A graph of each. They share their memory, so give the largest first, and replay one at a time."""
        pool, replays = torch.cuda.graph_pool_handle(), list[Work]()
        for work in works:
            work()  # Whatever is compiled or set up on first use must not be captured.
        self.synchronize()
        torch.cuda.empty_cache()  # Dead graphs' memory, which torch cannot give back during a capture.
        collects = gc.isenabled()
        gc.disable()  # To free an earlier graph during a capture would spoil it.
        try:
            for work in works:
                graph = torch.cuda.CUDAGraph()
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    graph.capture_end()
                replays.append(graph.replay)
        finally:
            if collects:
                gc.enable()
        return replays

    def seconds(self, works: Sequence[Work], repeats: int = 3) -> list[float]:
        """The median time of each, as a graph, to leave Python out. Each should take far longer than a replay."""
        times = []
        for replay in self.capture(works):
            events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
            for event in events:
                replay()
                event.record(self._stream)
            self.synchronize()
            times.append(statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events)) / 1000)
        return times

    def memory(self) -> Memory:
        """Gives back what torch holds and does not use, and starts `peak_bytes` afresh."""
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        self._held, self._outside_torch = torch.cuda.memory_reserved(), self._used_outside_torch()
        return Memory(*torch.cuda.mem_get_info())

    def peak_bytes(self) -> int:
        """The most that was in use since `memory`, beyond what was then. Code and graphs are outside torch's count."""
        self.synchronize()
        outside = max(0, self._used_outside_torch() - self._outside_torch)
        return torch.cuda.max_memory_reserved() - self._held + outside

    def kept_bytes(self) -> int:
        """How much more is still in use than at `memory`."""
        gc.collect()
        torch.cuda.empty_cache()
        return max(0, torch.cuda.memory_reserved() + self._used_outside_torch() - self._held - self._outside_torch)

    def _used_outside_torch(self) -> int:
        """Where the driver cannot tell processes apart, this includes the others on the card."""
        free, total = torch.cuda.mem_get_info()
        return (driver.own_bytes(self._uuid) or total - free) - torch.cuda.memory_reserved()


@contextlib.contextmanager
def _cuda_runtime(device: int) -> Iterator[Any]:
    from cupy_backends.cuda.api import runtime

    try:
        runtime.setDevice(device)
        yield runtime
    except runtime.CUDARuntimeError as error:
        raise OSError(brief(error)) from None


def load_function(cubin: bytes, name: str, shared_bytes: int, stream: int) -> Function:
    """Straight to the driver: cupy's own launch would pack a Python float as a double, whatever the kernel takes."""
    from cupy_backends.cuda.api import driver as api

    try:
        function = api.moduleGetFunction(api.moduleLoadData(cubin), name)
        if shared_bytes > _USUAL_SHARED_BYTES:
            api.funcSetAttribute(function, api.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes)
    except api.CUDADriverError as error:
        raise KernelError(f"the driver does not load {name}: {brief(error)}") from None

    def launch(grid: tuple[int, int], threads: int, shared: int, arguments: int) -> None:
        try:
            api.launchKernel(function, *grid, 1, threads, 1, 1, shared, stream, arguments, 0)
        except api.CUDADriverError as error:
            raise KernelError(f"the driver does not launch {name}: {brief(error)}") from None

    return launch
