"""`make gpu-check`, rehearsed on the emulator with tiny shapes."""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.gpu_check import PARTS
from benchmarks.gpu_jobs import FAILED, PASSED, SKIPPED, Job, run_jobs

ROOT = Path(__file__).parents[4]
# What a GPU host may lack.
ABSENT = [
    "llguidance",
    "pydantic",
    "ruamel",
    "openai",
    "grpc_health",
    "grpc_reflection",
    "opentelemetry",
    "boto3",
    "mistral_common",
    "aiohttp",
    "uvloop",
]
# The others test the emulator, the compiler or this script.
NOT_FOR_A_CARD = {"emulator", "toolchain", "gpu_check", "launches", "probe", "against_peft"}


def rehearse(output, *flags, **env):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--rehearse", "--output", output, *flags]
    done = subprocess.run(command, cwd=ROOT, env=os.environ | env | {"LD_PRELOAD": ""}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_it_runs_without_the_servers_packages_and_a_later_run_adds_what_it_skipped(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))")
    said = rehearse(tmp_path, PYTHONPATH=os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")]))
    assert "model 8B served: skipped (this Python lacks aiohttp" in said and "test rowwise: ok" in said
    assert rehearse(tmp_path, "--only=served").startswith("model 8B served: ok")
    tables, figures = (tmp_path / "performance.md").read_text(), json.loads((tmp_path / "figures.json").read_text())
    assert set(figures) == {name for part in PARTS.values() for name in part.timings} - {"model 1B"}
    assert len(re.findall(r"\| (met|MISSED) \|", tables)) == 10 and "the figures mean nothing" in tables
    assert figures["model 8B"]["short_turn"] > 0 and figures["linears int4"]["rows"][0]["tiles"]
    assert "| 8B served |" in tables and "| peer memory |" in tables


def test_every_file_of_cuda_tests_is_in_some_part():
    files = {path.stem.removeprefix("test_") for path in Path(__file__).parent.glob("test_*.py")}
    assert {name.split()[0] for part in PARTS.values() for name in part.tests} == files - NOT_FOR_A_CARD


def python_job(name, code, seconds=100):
    return Job(name, [sys.executable, "-c", code], seconds)


def test_it_goes_on_past_a_crash_and_a_hang(tmp_path):
    jobs = [python_job("crash", "import os; os.abort()"), python_job("hang", "import time; time.sleep(999)", 1)]
    outcomes = run_jobs([*jobs, python_job("fine", "print('done')")], tmp_path, at_once=1, deadline=float("inf"))
    assert [each.verdict for each in outcomes.values()] == [FAILED, FAILED, PASSED]
    assert (tmp_path / "fine.log").read_text() == "done\n"


def test_what_a_part_has_no_time_for_is_skipped_and_not_failed(tmp_path):
    jobs = [python_job("cut short", "import time; time.sleep(999)"), python_job("late", "raise SystemExit(1)")]
    outcomes = run_jobs(jobs, tmp_path, at_once=1, deadline=time.monotonic() + 2)
    assert [each.verdict for each in outcomes.values()] == [SKIPPED, SKIPPED]


def test_a_job_that_had_failed_a_test_before_it_was_cut_short_has_failed(tmp_path):
    job = python_job("failing", "import time; print('..F.', end='', flush=True); time.sleep(999)")
    assert run_jobs([job], tmp_path, at_once=1, deadline=time.monotonic() + 3)["failing"].verdict == FAILED
