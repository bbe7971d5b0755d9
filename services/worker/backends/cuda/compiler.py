"""NVRTC, through cupy. It needs no GPU, so CI compiles with the very function that a worker uses."""

import contextlib
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from ....common.errors import brief
from .programs import KernelError, Program, sources

# Left to fuse multiplies and adds as it saw fit, the compiler could round one row differently in two kernels.
_FLAGS = ["--std=c++17", "--fmad=false", "--ptxas-options=-v"]
_DIGEST_BYTES = 16


class Compiled(NamedTuple):
    cubin: bytes
    log: str  # With each kernel's registers and spills.


def nvrtc_version() -> tuple[int, int]:
    try:
        major, minor = _nvrtc().getVersion()
    except (RuntimeError, OSError) as error:
        raise KernelError(f"NVRTC cannot be loaded: {brief(error)}") from None
    return major, minor


def compile_program(program: Program, architecture: str) -> Compiled:
    """Any thread may call this, and several compile at once."""
    nvrtc_version()
    nvrtc, headers = _nvrtc(), dict(sources())
    source = headers.pop(program.filename)
    texts, names = [text.encode() for text in headers.values()], [name.encode() for name in headers]
    handle = nvrtc.createProgram(source, program.filename, texts, names)
    try:
        nvrtc.compileProgram(handle, [f"--gpu-architecture={architecture}", *_FLAGS, *program.flags])
        # cupy drops the image's last byte, as it would a string's terminator.
        return Compiled(nvrtc.getCUBIN(handle) + b"\0", nvrtc.getProgramLog(handle))
    except nvrtc.NVRTCError as error:
        first = next((line for line in nvrtc.getProgramLog(handle).splitlines() if "error" in line), brief(error))
        raise KernelError(f"{program.filename} does not compile for {architecture}: {first}") from None
    finally:
        nvrtc.destroyProgram(handle)


def cached_cubin(program: Program, architecture: str) -> bytes:
    """A file that is damaged is compiled again, and a folder that cannot be written only costs time."""
    key = xxhash.xxh3_128_hexdigest(repr((sources(), program, architecture, _FLAGS, nvrtc_version())).encode())
    folder = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tokenyard", "kernels")
    with contextlib.suppress(OSError):
        stored = (folder / key).read_bytes()
        if xxhash.xxh3_128_digest(cubin := stored[_DIGEST_BYTES:]) == stored[:_DIGEST_BYTES]:
            return cubin
    cubin = compile_program(program, architecture).cubin
    with contextlib.suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:  # Other workers may be writing it too.
            file.write(xxhash.xxh3_128_digest(cubin) + cubin)
        os.replace(file.name, folder / key)
    return cubin


def _nvrtc() -> Any:
    try:
        from cupy_backends.cuda.libs import nvrtc
    except ImportError:
        raise KernelError("cupy is not installed: install Tokenyard with its cuda12 or cuda13 extra") from None
    return nvrtc
