"""`make gpu-check`: the CUDA tests on a real card, and its timings. It needs no network and no model.

It runs in parts, the most telling first, and each ends within 8 minutes. Figures add up in the output folder from one
run to the next, so the parts can be run one at a time.
"""

import argparse
import importlib.util
import json
import os
import shutil
import sys
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from tokenyard.common.host import usable_cores
from tokenyard.worker.backends.cuda import driver

from .gpu_jobs import FAILED, SKIPPED, Job, Outcome, run_jobs
from .gpu_report import report
from .gpu_shapes import REAL, TINY

_SECONDS_FOR_A_PART = 470
_SECONDS_FOR_A_TEST, _SECONDS_FOR_A_TIMING = 300, 180
_TESTS = Path("tests/worker/backends/cuda")
_NEEDED = ("torch", "transformers", "pytest_timeout", "hypothesis", "grpc", "msgspec", "psutil", "xxhash")
_NEEDED_TO_SERVE = (
    *("aiohttp", "grpc_health", "grpc_reflection", "jinja2", "llguidance"),
    *("prometheus_client", "pydantic", "rich", "ruamel", "uvloop"),
)
_NEEDED_BY_TESTS = {
    "serving": _NEEDED_TO_SERVE,
    "images": (*_NEEDED_TO_SERVE, "mistral_common", "PIL"),
    "rich_requests": ("llguidance",),
}


class Part(NamedTuple):
    tests: tuple[str, ...] = ()  # Files in _TESTS. They run first, side by side.
    timings: tuple[str, ...] = ()  # Each has the card to itself.


PARTS = {
    "kernels": Part(
        ("linear", "attention", "mixed", "rowwise", "sampling", "recurrence"),
        ("linears bfloat16", "attention", "model 8B", "linears int4"),
    ),
    "models": Part(
        ("real_shapes", "models", "start", "pooling", "adapters", "host_tier"),
        ("model 8B-int4", "model 8B not-reproducible"),
    ),
    "formats": Part((), ("experts", "linears fp8", "model experts", "model 8B-fp8", "model hybrid", "model 1B")),
    "features": Part(
        ("serving", "rich_requests", "speculation", "images", "fallback"),
        ("model 8B served", "model 8B transformers"),
    ),
    "sanitizer": Part(
        tuple(f"{name} sanitized" for name in ("attention", "mixed", "linear", "rowwise", "sampling", "recurrence"))
    ),
    "ranks": Part(("nccl",), ("sums",)),
}


def measure(name: str, rehearse: bool) -> dict[str, Any]:
    from tokenyard.worker.backends.cuda import gpu

    from . import gpu_kernels, gpu_models, gpu_sums

    scale = TINY if rehearse else REAL
    match name.split():
        case ["sums"]:
            return gpu_sums.time_sums(rehearse)
        case ["linears", weights]:
            return gpu_kernels.time_linears(gpu.open_gpu(0), scale, weights)
        case ["experts"]:
            return gpu_kernels.time_experts(gpu.open_gpu(0), scale)
        case ["attention"]:
            return gpu_kernels.time_attention(gpu.open_gpu(0), scale)
        case ["model", model, "transformers"]:
            return gpu_models.time_transformers(gpu.open_gpu(0), scale.models[model], scale)
        case ["model", model, "served"]:
            return gpu_models.time_server(scale.models[model], scale)
        case words:
            return gpu_models.time_engine(scale.models[words[1]], scale, reproducible=len(words) == 2)


def check(output: Path, rehearse: bool, only: str) -> bool:
    outcomes: dict[str, Outcome] = {}
    every_timing: list[Job] = []
    for name, part in PARTS.items():
        tests = [_test_job(each, rehearse) for each in part.tests if not rehearse or each == "rowwise"]
        timings = [_timing_job(each, output, rehearse) for each in part.timings]
        every_timing += timings
        if name != only:
            tests, timings = (
                [job for job in jobs if only not in PARTS and only in job.name] for jobs in (tests, timings)
            )
        for job in timings:
            job.file(output, ".json").unlink(missing_ok=True)
        deadline = time.monotonic() + _SECONDS_FOR_A_PART
        outcomes |= run_jobs(tests, output, usable_cores(), deadline)
        outcomes |= run_jobs(timings, output, usable_cores() if rehearse else 1, deadline)
    if not outcomes:
        sys.exit(f"No job has {only!r} in its name, and the parts are {', '.join(PARTS)}.")
    _write_report(every_timing, output, rehearse)

    failed, skipped = ([name for name, each in outcomes.items() if each.verdict == kind] for kind in (FAILED, SKIPPED))
    for name in failed:
        print(f"FAILED {name}: {outcomes[name].why}\n")
    if skipped:
        print(f"Skipped: {', '.join(skipped)}. Each can be run alone with --only.")
    print(f"{'Failed: ' + ', '.join(failed) if failed else 'Nothing failed'}. Logs and figures are in {output}.")
    return not failed


def _test_job(name: str, rehearse: bool) -> Job:
    file, _, sanitized = name.partition(" ")
    options = ["-q", "--tb=short", "-rfEs", "-p", "no:cacheprovider", *["--gpu"] * (not rehearse)]
    command = [sys.executable, "-m", "pytest", *options, str(_TESTS / f"test_{file}.py")]
    cannot_run = _lacks(_NEEDED_BY_TESTS.get(file, ()))
    if sanitized:
        sanitizer = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
        # Without torch's allocator, each tensor has its own bounds. These tests capture no graph, which would need it.
        checker = [sanitizer or "", "--error-exitcode=1", "--report-api-errors=no"]
        command = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", *checker, *command, "-k", "bfloat16 or not float16"]
        command += ["--timeout=200", "--timeout-method=thread"]  # So that a hang is told from a lack of time.
        cannot_run = "" if sanitizer else "compute-sanitizer is not installed"
    return Job(f"test {name}", command, _SECONDS_FOR_A_PART if sanitized else _SECONDS_FOR_A_TEST, cannot_run)


def _timing_job(name: str, output: Path, rehearse: bool) -> Job:
    command = [sys.executable, "-m", "benchmarks.gpu_check", f"--output={output}", *["--rehearse"] * rehearse]
    cannot_run = _lacks(_NEEDED_TO_SERVE) if name.endswith("served") else ""
    if name == "sums" and not rehearse and driver.look_for_gpu().gpus == 1:
        cannot_run = "on one GPU, it would time the switches between ranks"
    if name.startswith("model ") and name.split()[1] not in (TINY if rehearse else REAL).models:
        cannot_run = "it has no tiny shape"
    return Job(name, [*command, f"--measure={name}"], _SECONDS_FOR_A_TIMING, cannot_run)


def _lacks(modules: Iterable[str]) -> str:
    missing = [name for name in modules if sys.modules.get(name, True) is None or not importlib.util.find_spec(name)]
    return f"this Python lacks {', '.join(missing)}" if missing else ""


def _write_report(timings: list[Job], output: Path, rehearse: bool) -> None:
    files = {job.name: job.file(output, ".json") for job in timings}
    figures = {name: json.loads(path.read_text()) for name, path in files.items() if path.exists()}
    tables = report(figures, TINY if rehearse else REAL)
    if rehearse:
        tables += "\nThis was a rehearsal on the emulator: the figures mean nothing.\n"
    (output / "figures.json").write_text(json.dumps(figures, indent=1))
    (output / "performance.md").write_text(tables)
    print(f"\n{tables}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(".cache/gpu-check"), help="a folder for logs and figures")
    parser.add_argument("--only", default="", help=f"one of {', '.join(PARTS)}; or the jobs with this in their names")
    parser.add_argument("--rehearse", action="store_true", help="on the emulator, with tiny shapes")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    os.environ["HF_HUB_OFFLINE"] = "1"
    if lacking := _lacks(_NEEDED):
        sys.exit(f"gpu-check cannot run: {lacking}.")
    if options.rehearse and options.measure:
        from tests.emulator.gpu import EmulatedGpu
        from tests.faults import rig

        EmulatedGpu().install(setattr)
        os.environ.update(rig.environment(RIG_EMULATED_GPU=1) if options.measure.endswith("served") else {})
    elif not options.rehearse and not (found := driver.look_for_gpu()).present:
        sys.exit(f"gpu-check needs a GPU, and {found.why_not}. `make test-cuda` needs none.")
    if options.measure:
        figures = measure(options.measure, options.rehearse)
        Job(options.measure, [], 0).file(options.output, ".json").write_text(json.dumps(figures))
    elif not check(options.output, options.rehearse, options.only):
        sys.exit(1)


if __name__ == "__main__":
    main()
