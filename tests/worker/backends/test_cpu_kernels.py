"""Builds kernel_check.cpp for each instruction set: under the sanitizers, or for NEON under an emulator."""

import platform
import subprocess
from pathlib import Path

import pytest

from tests.support.programs import need
from tokenyard.worker.backends.cpu import native

pytestmark = pytest.mark.slow

KERNELS = Path(native.__file__).parent / "kernels"
SOURCES = [*sorted(KERNELS.glob("*.cpp")), Path(__file__).with_name("kernel_check.cpp")]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
TARGETS = {"neon": ([], 4), "avx2": (AVX2, 8), "avx512": ([*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq"], 16)}


def check(folder, compiler, flags, emulator=()):
    command = [compiler, "-std=c++17", "-ffp-contract=off", "-pthread", f"-I{KERNELS}", *flags]
    # As one unit, since most of a file's time goes to the headers that all of them share.
    (folder / "all.cpp").write_text("".join(f'#include "{source}"\n' for source in SOURCES))
    subprocess.run([*command, folder / "all.cpp", "-o", folder / "check"], check=True)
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
    assert check(tmp_path, need("c++"), [*flags, "-Og", "-fsanitize=thread"], fixed_addresses).startswith(
        f"{lanes} lanes"
    )


def test_the_neon_kernels_are_right_on_an_emulator(tmp_path):
    output = check(tmp_path, need("aarch64-linux-gnu-g++"), ["-O2", "-static"], [need("qemu-aarch64")])
    assert output.startswith("4 lanes")
