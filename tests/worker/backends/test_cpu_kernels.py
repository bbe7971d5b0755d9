"""Builds kernel_check.cpp for each instruction set: under the sanitizers, or for NEON under an emulator."""

import platform
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.programs import need
from tokenyard.worker.backends.cpu import native

KERNELS = Path(native.__file__).parent / "kernels"
SOURCES = [Path(__file__).with_name("kernel_check.cpp"), *KERNELS.glob("*.cpp")]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
TARGETS = {"neon": ([], 4), "avx2": (AVX2, 8), "avx512": ([*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq"], 16)}


def check(folder, compiler, flags, emulator=()):
    command = [compiler, "-std=c++17", "-ffp-contract=off", "-pthread", f"-I{KERNELS}", *flags]
    objects = [folder / f"{source.stem}.o" for source in SOURCES]
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda a, b: subprocess.run([*command, "-c", a, "-o", b], check=True), SOURCES, objects))
    subprocess.run([*command, *objects, "-o", folder / "check"], check=True)
    result = subprocess.run([*emulator, folder / "check"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("name", native.supported_instruction_sets())
def test_kernels_stay_inside_their_buffers(tmp_path, name):
    flags, lanes = TARGETS[name]
    sanitizers = ["-O0", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    assert check(tmp_path, need("c++"), [*flags, *sanitizers]).startswith(f"{lanes} lanes")


def test_the_threads_never_race(tmp_path):
    flags, lanes = TARGETS[native.supported_instruction_sets()[-1]]
    fixed_addresses = [need("setarch"), platform.machine(), "-R"]  # Older sanitizers fail under new kernels' layouts.
    assert check(tmp_path, need("c++"), [*flags, "-O1", "-fsanitize=thread"], fixed_addresses).startswith(
        f"{lanes} lanes"
    )


def test_the_neon_kernels_are_right_on_an_emulator(tmp_path):
    output = check(tmp_path, need("aarch64-linux-gnu-g++"), ["-O3", "-static"], [need("qemu-aarch64")])
    assert output.startswith("4 lanes")
