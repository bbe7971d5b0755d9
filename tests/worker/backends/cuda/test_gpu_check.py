"""`make gpu-check`, rehearsed on the emulator with tiny shapes."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.gpu_check import Job, run_jobs

ROOT = Path(__file__).parents[4]
# What a GPU host may lack.
ABSENT = [
    "openai",
    "grpc_health",
    "grpc_reflection",
    "opentelemetry",
    "boto3",
    "mistral_common",
    "aiohttp",
    "uvloop",
]


def test_it_runs_tests_and_every_timing_without_the_servers_packages(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({ABSENT}))")
    env = os.environ | {"PYTHONPATH": str(tmp_path), "LD_PRELOAD": ""}
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--rehearse", "--output", tmp_path]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(re.findall(r"^(met|MISSED) ", done.stdout, re.M)) == 4 and "the figures mean nothing" in done.stdout
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert figures["8B transformers"]["one_stream"] > 0 and figures["8B kernels"]["linears"][0]["tiles"]
    assert "Sums over 2 ranks" in done.stdout


def test_it_goes_on_past_a_crash_and_a_hang(tmp_path):
    codes = {"crash": "import os; os.abort()", "hang": "import time; time.sleep(999)", "fine": "print('done')"}
    jobs = [Job(name, ["-c", code], 2 if name == "hang" else 100) for name, code in codes.items()]
    failures = run_jobs(jobs, tmp_path, at_once=1, deadline=float("inf"))
    assert list(failures) == ["crash", "hang"] and (tmp_path / "fine.log").read_text() == "done\n"
