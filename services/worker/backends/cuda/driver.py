"""Asks NVIDIA's driver what is here, in milliseconds and with nothing installed.

As a script, it prints what `make` should install: cuda12, cuda13 or cpu.
"""

import contextlib
import ctypes
import os
from typing import NamedTuple

_NO_DEVICE, _STUB_LIBRARY = 100, 34
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_OLDEST_FOR_CUDA_13 = (7, 5)
_MOST_PROCESSES = 256


class Found(NamedTuple):
    present: bool
    why_not: str = ""
    surprising: bool = False  # A driver is installed, and does not work.
    cuda: int = 0  # The newest major version that the driver runs. 0 on ROCm.
    oldest_card: tuple[int, int] = (0, 0)
    gpus: int | None = None  # Unknown on ROCm.

    @property
    def extra(self) -> str:
        if self.cuda >= 13 and self.oldest_card >= _OLDEST_FOR_CUDA_13:
            return "cuda13"
        return "cuda12" if self.cuda >= 12 else "cpu"


class Card(NamedTuple):
    name: str
    free: int
    total: int


def look_for_gpu() -> Found:
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        if os.path.exists("/dev/kfd") and os.environ.get("CUDA_VISIBLE_DEVICES") != "":
            return Found(True)
        return Found(False, "no GPU driver is installed (libcuda.so.1 cannot be loaded)")
    if (status := library.cuInit(0)) in (_NO_DEVICE, _STUB_LIBRARY):
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        return Found(
            False, "the driver sees no GPU" + (f" (CUDA_VISIBLE_DEVICES is {hidden!r})" * (hidden is not None))
        )
    if status:
        text = ctypes.c_char_p()
        library.cuGetErrorString(status, ctypes.byref(text))
        return Found(False, f"the GPU driver does not start: error {status}, {(text.value or b'').decode()}", True)

    def ask(function: str, *arguments: int) -> int:
        answer = ctypes.c_int()
        getattr(library, function)(ctypes.byref(answer), *arguments)
        return answer.value

    devices = [ask("cuDeviceGet", index) for index in range(ask("cuDeviceGetCount"))]
    cards = [
        (ask("cuDeviceGetAttribute", _CAPABILITY_MAJOR, each), ask("cuDeviceGetAttribute", _CAPABILITY_MINOR, each))
        for each in devices
    ]
    if not cards:
        return Found(False, "the driver sees no GPU")
    return Found(True, cuda=ask("cuDriverGetVersion") // 1000, oldest_card=min(cards), gpus=len(cards))


def list_cards() -> list[Card]:
    """The visible ones, in order, without making a context on any. None on ROCm."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    cards, count = [], ctypes.c_int()
    if library.cuInit(0) == 0:
        library.cuDeviceGetCount(ctypes.byref(count))
    for index in range(count.value):
        device, total = ctypes.c_int(), ctypes.c_size_t()
        name, bus = ctypes.create_string_buffer(256), ctypes.create_string_buffer(32)
        library.cuDeviceGet(ctypes.byref(device), index)
        library.cuDeviceGetName(name, len(name), device)
        library.cuDeviceGetPCIBusId(bus, len(bus), device)
        library.cuDeviceTotalMem_v2(ctypes.byref(total), device)
        cards.append(Card(name.value.decode(errors="replace"), _free_bytes(bus.value, total.value), total.value))
    return cards


def _free_bytes(bus: bytes, total: int) -> int:
    """All of it, where NVML cannot tell: it may be absent, and of a MIG slice it gives the whole card's figures."""
    with contextlib.suppress(OSError, AttributeError):
        nvml, handle, memory = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p(), (ctypes.c_ulonglong * 3)()
        if not (nvml.nvmlInit_v2() or nvml.nvmlDeviceGetHandleByPciBusId_v2(bus, ctypes.byref(handle))):
            status, (whole, free, _) = nvml.nvmlDeviceGetMemoryInfo(handle, memory), memory
            if status == 0 and total <= whole < 1.1 * total:
                return int(min(free, total))
    return total


class _Process(ctypes.Structure):
    """nvmlProcessInfo_t."""

    _fields_ = (("pid", ctypes.c_uint), ("bytes", ctypes.c_longlong), ("instances", ctypes.c_uint * 2))


def own_bytes(uuid: str) -> int | None:
    """What this process holds on a card. None where NVML cannot tell, as in containers where it has the host's ids."""
    with contextlib.suppress(OSError, AttributeError):
        nvml, handle = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
        count, processes = ctypes.c_uint(_MOST_PROCESSES), (_Process * _MOST_PROCESSES)()
        if not (
            nvml.nvmlInit_v2()
            or nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}".encode(), ctypes.byref(handle))
            or nvml.nvmlDeviceGetComputeRunningProcesses_v3(handle, ctypes.byref(count), processes)
        ):
            own = (each.bytes for each in processes[: count.value] if each.pid == os.getpid() and each.bytes > 0)
            return next(own, None)
    return None


if __name__ == "__main__":
    print(look_for_gpu().extra)
