"""`make gpu-check`: the CUDA tests on a real card, and then its timings. It needs no network and no model.

Each part is a process with a deadline, because a kernel that faults spoils its process, and one run should show all.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from tokenyard.worker.backends.cuda import driver

from .gpu_report import ENGINES, report
from .gpu_shapes import REAL, TINY

_TESTS = ("models", "start", "sampling", "linear", "attention", "mixed", "rowwise")
_SUMS = "nccl sums"
_SECONDS = 450  # For everything.
_LINES_OF_A_FAILURE = 12


class Job(NamedTuple):
    name: str
    arguments: list[str]  # Python's.
    seconds: float


def run_jobs(jobs: list[Job], output: Path, at_once: int, deadline: float) -> dict[str, str]:
    """Return what went wrong with each that failed."""

    def run(job: Job) -> str:
        log, start = output / f"{job.name.replace(' ', '-')}.log", time.monotonic()
        with log.open("w") as file:
            try:
                limit = max(0, min(job.seconds, deadline - start))
                status = subprocess.call([sys.executable, *job.arguments], stdout=file, stderr=file, timeout=limit)
                why = f"exit status {status}" if status else ""
            except subprocess.TimeoutExpired:
                why = "out of time"
        print(f"{job.name}: {why or 'ok'} ({time.monotonic() - start:.0f} s)", flush=True)
        tail = log.read_text(errors="replace").splitlines()[-_LINES_OF_A_FAILURE:]
        return why and "\n  ".join([f"{why}; see {log}", *(line[:200] for line in tail)])

    with ThreadPoolExecutor(at_once) as pool:
        return {job.name: why for job, why in zip(jobs, pool.map(run, jobs), strict=True) if why}


def time_part(part: str, rehearse: bool) -> dict[str, Any]:
    import torch

    from tokenyard.worker.backends.cuda import gpu

    from . import gpu_kernels, gpu_models, gpu_sums

    if part == _SUMS:
        return gpu_sums.time_sums(rehearse)
    (model, kind), scale = part.split(), TINY if rehearse else REAL
    arguments = (gpu.open_gpu(), scale.models[model], scale)
    if kind == "kernels":
        torch.backends.cuda.enable_cudnn_sdp(True)  # At these fixed shapes, torch may use its fastest.
        return gpu_kernels.time_kernels(*arguments)
    if kind == "transformers":
        return gpu_models.time_transformers(*arguments)
    if kind == "4-bit":
        arguments[1]["quantization_config"] = {"quant_method": "gptq", "bits": 4, "group_size": 128}
    return gpu_models.time_engine(*arguments, reproducible=kind != "not-reproducible")


def check(output: Path, rehearse: bool, only: str) -> bool:
    deadline, scale = time.monotonic() + _SECONDS, TINY if rehearse else REAL
    pytest = ["-m", "pytest", "-q", "--tb=short", "-rfE", "-p", "no:cacheprovider", *["--gpu"] * (not rehearse)]
    *tests, nccl = (
        Job(f"test {n}", [*pytest, f"tests/worker/backends/cuda/test_{n}.py"], 150) for n in (*_TESTS, "nccl")
    )
    timing = ["-m", "benchmarks.gpu_check", f"--output={output}", *["--rehearse"] * rehearse, "--part"]
    # What the targets need comes first, in case time runs out.
    parts = [f"{model} {kind}" for kind in ("kernels", *ENGINES) for model in reversed(scale.models)]
    parts.insert(first := 2 * len(scale.models), _SUMS)
    parts.insert(first + 1, "8B 4-bit")
    # Ranks spin while they wait for each other, so they have the card to themselves.
    alone = [Job(part, [*timing, part], 120) for part in parts]
    alone[first:first] = [] if rehearse else [nccl]
    together, alone = ([job for job in jobs if only in job.name] for jobs in (tests[-1:] if rehearse else tests, alone))
    if not together and not alone:
        sys.exit(f"No part has {only!r} in its name.")
    for part in parts:
        _figures_file(output, part).unlink(missing_ok=True)
    failures = run_jobs(together, output, len(tests), deadline)
    failures |= run_jobs(alone, output, 1, deadline)

    figures = {part: json.loads(path.read_text()) for part in parts if (path := _figures_file(output, part)).exists()}
    (output / "figures.json").write_text(json.dumps(figures, indent=1))
    print(*(f"\nFAILED {name}: {why}" for name, why in failures.items()), *report(figures, scale), sep="\n")
    if rehearse:
        print("This was a rehearsal on the emulator: the figures mean nothing.")
    print(f"\n{'Failed: ' + ', '.join(failures) if failures else 'Nothing failed'}. Logs and figures are in {output}.")
    return not failures


def _figures_file(output: Path, part: str) -> Path:
    return output / f"{part.replace(' ', '-')}.json"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(".cache/gpu-check"), help="a folder for logs and figures")
    parser.add_argument("--only", default="", help="run only the parts with this in their names, such as test or 8B")
    parser.add_argument("--rehearse", action="store_true", help="on the emulator, with tiny shapes")
    parser.add_argument("--part", help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    os.environ["HF_HUB_OFFLINE"] = "1"
    if options.rehearse and options.part:
        from tests.emulator.gpu import EmulatedGpu

        EmulatedGpu().install(setattr)
    elif not options.rehearse and not (found := driver.look_for_gpu()).present:
        sys.exit(f"gpu-check needs a GPU, and {found.why_not}. `make test-cuda` needs none.")
    if options.part:
        _figures_file(options.output, options.part).write_text(json.dumps(time_part(options.part, options.rehearse)))
    elif not check(options.output, options.rehearse, options.only):
        sys.exit(1)


if __name__ == "__main__":
    main()
