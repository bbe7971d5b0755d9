"""The one way that a kernel is launched. Its parameters are read from its source, so the types cannot drift apart."""

import ctypes
import re
import struct
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from ....common.host import usable_cores
from ....common.units import ceil_div, round_up
from ..reference.cache import FP8
from ..reference.runner import TorchBatch
from .gpu import Gpu
from .programs import KernelError, Program, sources

_BY_VALUE = {"int": "i", "float": "f", "SlotTable": "Qiiii"}


def read_signature(filename: str, name: str) -> list[tuple[str, str]]:
    """Each parameter's type, without const, and its name."""
    found = re.search(rf"__global__ void\s+(?:__launch_bounds__\(.*\)\s+)?{name}\(([^)]*)\)", sources()[filename])
    assert found, f"{filename} has no kernel {name}"
    return [(each.split()[-2], each.split()[-1]) for each in found[1].split(",")]


def block_threads(width: int, values_each: int) -> int:
    """It sets the order of a row's sums, so nothing but the row's width may decide it."""
    return min(1024, round_up(ceil_div(width, values_each), 32))


def row_threads(width: int) -> int:
    if width % 4:
        raise KernelError(f"the hidden size is {width}, and the kernel needs a multiple of 4")
    return block_threads(width, 8)


class Kernel:
    """Takes a tensor or None for a pointer, a number for a number, and the batch for a SlotTable."""

    def __init__(self, gpu: Gpu, built: Any, program: Program, name: str, shared_bytes: int) -> None:
        element = torch.bfloat16 if dict(program.defines)["BFLOAT16"] else torch.float16
        pointed_to: dict[str, tuple[torch.dtype, ...]] = {
            "Element*": (element,),
            "float*": (torch.float32,),
            "int*": (torch.int32,),
        }
        pointed_to |= {"Index*": (torch.int64,), "void*": (element, torch.int32)}
        pointed_to["Cached*"] = (FP8 if dict(program.defines).get("FLOAT8_CACHE") else element,)
        self._name, self._shared_bytes, self._place = name, shared_bytes, gpu.place
        signature = read_signature(program.filename, name)
        self._parameters = [(parameter, pointed_to.get(kind) or kind) for kind, parameter in signature]
        codes = ["Q" if kind in pointed_to else _BY_VALUE[kind] for kind, _ in signature]
        self._packing = struct.Struct("@" + "".join(codes))
        sizes = [struct.calcsize(code) for code in codes]
        ends = [struct.calcsize("".join(codes[: index + 1])) for index in range(len(codes))]
        # The driver copies the arguments during the launch, so one buffer serves every call.
        self._buffer = ctypes.create_string_buffer(self._packing.size)
        starts = [ctypes.addressof(self._buffer) + end - size for end, size in zip(ends, sizes, strict=True)]
        self._pointers = (ctypes.c_void_p * len(codes))(*starts)
        self._function = gpu.load(built, name, sizes, shared_bytes)

    def __call__(self, grid: int | tuple[int, int], threads: int, /, **arguments: Any) -> None:
        values: list[int | float] = []
        for name, kind in self._parameters:
            value = arguments.pop(name)
            if isinstance(kind, tuple):
                values.append(0 if value is None else self._address(name, value, kind))
            elif isinstance(value, TorchBatch):
                values += value.table.data_ptr(), *value.layout.for_kernels
            else:
                values.append(value)
        if arguments:
            raise TypeError(f"{self._name} takes no {', '.join(arguments)}")
        self._packing.pack_into(self._buffer, 0, *values)
        if 0 not in (grid := (grid, 1) if isinstance(grid, int) else grid):
            self._function(grid, threads, self._shared_bytes, ctypes.addressof(self._pointers))

    def _address(self, name: str, tensor: Tensor, dtypes: tuple[torch.dtype, ...]) -> int:
        if tensor.dtype not in dtypes or tensor.device != self._place or not tensor.is_contiguous():
            raise TypeError(f"{self._name} takes {name} as contiguous {dtypes[0]} on {self._place}")
        return tensor.data_ptr()


class Library:
    """Kernels, each compiled and loaded when it is first asked for."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._built: dict[Program, Callable[[], Any]] = {}
        self._kernels: dict[tuple[Program, str], Kernel] = {}

    def build(self, programs: Iterable[Program]) -> None:
        """Compile several at once. A failure is raised only when its kernel is asked for."""
        with ThreadPoolExecutor(usable_cores()) as pool:
            self._built |= {
                each: pool.submit(self._gpu.build, each).result for each in programs if each not in self._built
            }

    def get(self, program: Program, name: str, shared_bytes: int = 0) -> Kernel:
        if (kernel := self._kernels.get((program, name))) is None:
            if shared_bytes > self._gpu.shared_bytes:
                raise KernelError(f"{name} needs {shared_bytes} bytes of shared memory, which this card lacks")
            self.build([program])
            kernel = Kernel(self._gpu, self._built[program](), program, name, shared_bytes)
            self._kernels[program, name] = kernel
        return kernel
