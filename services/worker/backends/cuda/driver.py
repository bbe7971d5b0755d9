"""Asks NVIDIA's driver what is here, in milliseconds and with nothing installed.

As a script, it prints what `make` should install: cuda12, cuda13 or cpu.
"""

import ctypes
import os
from typing import NamedTuple

_NO_DEVICE, _STUB_LIBRARY = 100, 34
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76
_OLDEST_FOR_CUDA_13 = (7, 5)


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


if __name__ == "__main__":
    print(look_for_gpu().extra)
