"""Builds the CPU kernels: one plain shared library for each instruction set of this architecture."""

import platform
from glob import glob

from setuptools import Extension, find_packages, setup

KERNELS = "services/worker/backends/cpu/kernels"
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
X86 = {"avx2": AVX2, "avx512": [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]}
INSTRUCTION_SETS = {"x86_64": X86, "aarch64": {"neon": []}, "arm64": {"neon": []}}
# A compiler that fused multiplies and adds as it saw fit could round one row differently in two
# tile shapes. The kernels fuse them explicitly. -fno-wrapv undoes a flag of Python's own build.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-wrapv", "-fvisibility=hidden"]

setup(
    package_dir={"tokenyard": "services"},
    packages=["tokenyard", *(f"tokenyard.{name}" for name in find_packages("services"))],
    package_data={
        "": ["py.typed", "*.pyi", "slot_table.h", "kernels/*.cu", "kernels/*.cuh"],
        "tokenyard.router.http.page": ["page.*", "scripts/*", "vendor/*/*"],
    },
    include_package_data=False,
    ext_modules=[
        Extension(
            f"tokenyard.worker.backends.cpu._{name}",
            sources=sorted(glob(f"{KERNELS}/*.cpp")),
            depends=sorted(glob(f"{KERNELS}/*.h")),
            extra_compile_args=[*FLAGS, "-pthread", *flags],
            extra_link_args=["-pthread"],
            optional=True,  # With no compiler, the worker runs on the reference back end, and says so.
        )
        for name, flags in INSTRUCTION_SETS.get(platform.machine(), {}).items()
    ],
)
