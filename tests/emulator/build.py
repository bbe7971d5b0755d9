"""Compiles the kernels' own source for the CPU. If this process runs under the sanitizers, so does the result."""

import ctypes
import functools
import os
import platform
import re
import subprocess
import tempfile
from pathlib import Path

import xxhash

from tokenyard.worker.backends.cuda.programs import KernelError

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / ".cache" / "emulator"
SANITIZED = hasattr(ctypes.CDLL(None), "__asan_init")
FLAGS = ["-std=c++17", "-shared", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-gnu-unique"]
FLAGS += ["-march=native"] * (platform.machine() == "x86_64")
SANITIZERS = ["-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-lubsan"]
KERNEL_FLAGS = ["-O1", "-fvisibility=hidden", "-fno-exceptions", "-nodefaultlibs", "-lm"]


@functools.cache
def own_files():
    return {path.name: path.read_text() for path in sorted(HERE.iterdir()) if path.suffix in (".h", ".cpp", ".cuh")}


def compile_library(files, main, flags, compiler="g++"):
    """Return its path. It is kept, under a hash of all that went into it."""
    library = CACHE / f"{xxhash.xxh3_128_hexdigest(repr((files, main, FLAGS, flags)).encode())}.so"
    if library.exists():
        return library
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
        command = [compiler, *FLAGS, "-I.", main, *flags, "-o", "out.so"]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        if done.returncode:
            raise KernelError(next(line for line in done.stderr.splitlines() if "error" in line))
        Path(folder, "out.so").replace(library)
    return library


@functools.cache
def runtime():
    return compile_library(own_files(), "runtime.cpp", ["-O3", "-fno-semantic-interposition"])


def build(program, sources):
    kernels = re.findall(r"__global__ void\s+(?:__launch_bounds__\(.*\)\s+)?(\w+)", sources[program.filename])
    main = f'#include "{program.filename}"\n' + "".join(f"EXPORT_KERNEL({name})\n" for name in kernels)
    used = {name: text for name, text in sources.items() if name == program.filename or not name.endswith(".cu")}
    flags = [*KERNEL_FLAGS, *SANITIZERS * SANITIZED, *program.flags, str(runtime())]
    return compile_library(used | own_files() | {"main.cpp": main}, "main.cpp", flags)
