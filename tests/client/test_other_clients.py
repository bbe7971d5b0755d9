"""Other people's clients, each in a process of the environment that `make test` sets up for them."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from tests.support.checkpoints import TOKENS, write_checkpoint
from tests.support.programs import clients
from tests.support.scripted import CALLS, KEY

pytestmark = pytest.mark.slow

OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_API_KEY": "",
}


def run(program, *arguments):
    command = [clients() / "bin/python", "-I", Path(__file__).with_name("programs") / program, *arguments]
    done = subprocess.run(command, env=os.environ | OFFLINE, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_langchain_invokes_streams_calls_tools_and_structures(scripted_server):
    seen = run("langchain_app.py", scripted_server.url, KEY)
    assert seen["texts"] == [["Hello there, friend.", 4]] * 2
    assert seen["calls"] == [[list(call) for call in CALLS]] * 2
    assert seen["after the tools"] == "Hello there, friend."
    assert len(seen["structured"]) == 2 and set(seen["structured"]) <= {"Oslo", "Lima"}


def test_the_evaluation_harness_scores_as_it_does_with_transformers(processes, tmp_path):
    server = processes.serve(write_checkpoint(tmp_path, "Llama", vocab_size=TOKENS), "--dtype=float32")
    ours, theirs = run("evaluation.py", f"{server.url}/completions", tmp_path)
    for kind, scores in theirs["scores"].items():
        figures = {name: value for name, value in scores.items() if "," in name and "stderr" not in name}
        assert figures and {name: ours["scores"][kind][name] for name in figures} == pytest.approx(figures, rel=1e-3)
    ours, theirs = ours["replies"], theirs["replies"]
    assert ours["generate_until"] == theirs["generate_until"] and len(set(map(tuple, ours["generate_until"]))) > 1
    for own, expected in zip(ours["multiple_choice"], theirs["multiple_choice"], strict=True):
        assert own == [[pytest.approx(logprob, abs=1e-3), is_greedy] for logprob, is_greedy in expected]
