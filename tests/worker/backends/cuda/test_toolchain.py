"""Real NVRTC and real cupy, under CUDA 12 and 13, each in the environment that `make test-cuda` sets up for it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.programs import absent, need
from tokenyard.common.errors import Diagnosis
from tokenyard.worker.backends.cuda import driver
from tokenyard.worker.backends.cuda.packages import check_packages
from tokenyard.worker.backends.cuda.programs import sources

ROOT = Path(__file__).parents[4]
PRELUDE = """
import json
from tokenyard.worker.backends.cuda import compiler, programs
from tokenyard.worker.backends.dtypes import BFLOAT16, FLOAT16
"""


def run(*command, **env):
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"} | env
    done = subprocess.run(command, env=environment, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(params=[12, 13], ids="cuda{}".format)
def python(request, tmp_path):
    interpreter = ROOT / f".cache/cuda{request.param}/bin/python"
    if not interpreter.exists():
        absent(f"NVRTC {request.param}, which `make test-cuda` installs")
    check = f"assert compiler.nvrtc_version()[0] == {request.param}\n"
    return lambda code, **env: run(interpreter, "-c", PRELUDE + check + code, **{"XDG_CACHE_HOME": tmp_path} | env)


@pytest.fixture(scope="module")
def fake_driver(tmp_path_factory):
    folder = tmp_path_factory.mktemp("driver")
    run(need("gcc"), "-shared", "-fPIC", Path(__file__).with_name("fake_driver.c"), "-o", folder / "libcuda.so.1")
    return {"LD_LIBRARY_PATH": str(folder), "STATUS": "0", "VERSION": "13000", "CARD": "80"}


@pytest.mark.parametrize(
    ("python", "architecture", "dtype"),
    [(12, "sm_80", "BFLOAT16"), (12, "sm_90", "FLOAT16"), (13, "sm_80", "FLOAT16"), (13, "sm_90", "BFLOAT16")],
    indirect=["python"],
)
def test_every_kernel_compiles_with_no_warning_and_no_spill(python, architecture, dtype):
    """float16 differs in a few instructions, so each type meets each CUDA and each architecture, but not each pair.

    The linear kernel's tiles are most of the time. Each architecture's two CUDAs divide them.
    """
    code = f"""
from concurrent.futures import ThreadPoolExecutor
from tests.support.cuda_programs import sample_programs
every = sample_programs({dtype}, "{architecture}")
every = [each for i, each in enumerate(every) if each.filename != "linear.cu" or i % 2 == {int(dtype == "FLOAT16")}]
logs = ThreadPoolExecutor(2).map(lambda each: compiler.compile_program(each, "{architecture}").log, every)
print(json.dumps(dict(zip(map(repr, every), logs))))
"""
    logs = json.loads(python(code))
    assert all(any(f"'{name}'" in program for program in logs) for name in sources() if name.endswith(".cu"))
    for program, log in logs.items():
        usage = set(re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill loads", log))
        assert usage == {("0", "0", "0")} and "warning" not in log, (program, log)


@pytest.mark.parametrize("python", [13], indirect=True)
def test_the_linear_kernels_loop_has_few_instructions_in_every_weight_format(python):
    code = """
from benchmarks import sass
loops = sass.count_loops(sass.FORMATS)
print(json.dumps([(loop.tile.m, loop.tile.format.defines["BITS"], loop.per_mma, loop.per_weight) for loop in loops]))
"""
    loops = json.loads(python(code))
    prefill = [per_mma for rows, _, per_mma, _ in loops if rows == 128]
    decode = [per_weight for rows, bits, _, per_weight in loops if (rows, bits) == (16, 4)]
    assert len(prefill) == 11 and all(1 < each <= 4 for each in prefill)
    assert len(decode) == 4 and all(1 < each <= 3 for each in decode)


def test_cubins_are_whole_and_are_cached_on_disk(python, tmp_path):
    code = """
import struct
compile_program, compiled = compiler.compile_program, []
compiler.compile_program = lambda *arguments: (compiled.append(1), compile_program(*arguments))[1]
cubin = compiler.cached_cubin(programs.program("rowwise.cu", BFLOAT16), "sm_90")
segments_at, sections_at, segment_size, segments, section_size, sections = struct.unpack_from("<32xQQ6x4H", cubin)
assert len(cubin) == max(segments_at + segment_size * segments, sections_at + section_size * sections)
print(len(compiled))
"""
    assert [python(code), python(code)] == ["1\n", "0\n"]
    (stored,) = (tmp_path / "tokenyard/kernels").iterdir()
    stored.write_bytes(stored.read_bytes()[:-9])
    assert [python(code), python(code), python(code, XDG_CACHE_HOME=stored)] == ["1\n", "0\n", "1\n"]


def test_a_failed_compilation_says_why(python):
    code = """
programs.sources()["rowwise.cu"] += "nonsense"
for architecture in ("sm_90", "sm_999"):
    try:
        compiler.compile_program(programs.program("rowwise.cu", BFLOAT16), architecture)
    except programs.KernelError as error:
        print(error)
"""
    syntax, architecture = python(code).splitlines()
    assert "rowwise.cu does not compile for sm_90: rowwise.cu(" in syntax and "gpu-architecture" in architecture


def test_cupy_hands_the_driver_what_the_kernel_declares(python, fake_driver):
    code = """
import ctypes, types, torch
from tests.support.kernels import Bench
from tokenyard.worker.backends.cuda.gpu import Gpu
gpu = Gpu.__new__(Gpu)
vars(gpu).update(place=torch.device("cpu"), name="", architecture="sm_90", shared_bytes=227 << 10)
gpu._stream, gpu.upload = types.SimpleNamespace(cuda_stream=0x7F0012345678), torch.from_numpy
bench = Bench(gpu, BFLOAT16)
bench.ours.add_norm(bench.floats(3, 512), None, torch.arange(512.0) * 2.5, 1e-5)
bench.ours.linear(bench.random(1, 8), bench.random(70, 8), None)
try:
    bench.ours.embed(bench.random(50, 8), bench.batch([(0, 0, 1)]))
except programs.KernelError as error:
    ctypes.CDLL(None).fflush(None)
    print(error)
"""
    assert python(code, **fake_driver).splitlines() == [
        "add_norm<<<(3 1 1), (64 1 1), 256, 0x7f0012345678>>> x (nil), weight 2.5, width 512, eps 1e-05",
        "linear attribute 8 = 98304",
        "linear<<<(3 1 1), (128 1 1), 98304, 0x7f0012345678>>>",
        "embed<<<(1 1 1), (32 1 1), 0, 0x7f0012345678>>>",
        "the driver does not launch embed: CUDA_ERROR_MADE_UP: made up",
    ]


@pytest.mark.parametrize(
    ("machine", "extra"),
    [
        ({}, "cuda13"),
        ({"VERSION": "12040"}, "cuda12"),
        ({"CARD": "70"}, "cuda12"),
        ({"VERSION": "11080"}, "cpu"),
        ({"STATUS": "100"}, "cpu"),
    ],
    ids=str,
)
def test_the_driver_picks_the_extra(fake_driver, machine, extra):
    assert run(sys.executable, "-I", "-S", driver.__file__, **fake_driver | machine) == f"{extra}\n"


@pytest.mark.parametrize(
    ("machine", "notice", "because"),
    [
        ({"STATUS": "803"}, "Running on the CPU, because the GPU driver does not start: error 803", "error 803"),
        ({"STATUS": "100"}, "is ready", "the driver sees no GPU (CUDA_VISIBLE_DEVICES is '')"),
        (
            {"CUDA_VISIBLE_DEVICES": "GPU-8932f937-d72c,GPU-1b5f0c6e-77aa"},
            "To use the GPU, install Tokenyard with its cuda13 extra",
            "was built without support for",
        ),
    ],
    ids=["broken", "hidden", "cpu torch, and GPUs named by UUID"],
)
def test_a_gpu_that_cannot_be_used_is_explained(processes, tiny, fake_driver, machine, notice, because):
    if "STATUS" not in machine and run(sys.executable, "-c", "import torch; print(torch.version.cuda)") != "None\n":
        pytest.skip("needs a torch without CUDA")
    env = fake_driver | machine | {"LD_PRELOAD": ""}
    worker = processes.start("worker", tiny, env=env)
    assert worker.expect("is ready: .* on (cpu|reference)") and notice in worker.output
    assert because in processes.diagnosis("worker", tiny, "--device=cuda", env=env)


def test_only_this_processs_memory_counts_where_the_driver_knows_its_id(fake_driver, tmp_path):
    (tmp_path / "libnvidia-ml.so.1").symlink_to(Path(fake_driver["LD_LIBRARY_PATH"], "libcuda.so.1"))
    code = "from tokenyard.worker.backends.cuda.driver import own_bytes as own; print(*map(own, ['own', 'host', 'x']))"
    assert run(sys.executable, "-c", code, LD_LIBRARY_PATH=str(tmp_path)) == f"{5 << 30} None None\n"


def test_packages_of_two_cudas_are_refused():
    check_packages({"cupy-cuda12x", "nvidia-nccl-cu12"}, 12, 13, "cuda13")
    with pytest.raises(Diagnosis, match="pip uninstall nvidia-nccl-cu12 cupy-cuda13x nvidia-nccl-cu13"):
        check_packages({"cupy-cuda13x", "nvidia-nccl-cu12", "nvidia-nccl-cu13"}, 13, 13, "cuda13")
    with pytest.raises(Diagnosis, match=r"(?s)driver is too old.*cuda12 extra"):
        check_packages(set(), 13, 12, "cuda12")
