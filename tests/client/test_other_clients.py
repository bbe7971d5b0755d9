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
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
}


def run(program, *arguments):
    command = [clients() / "bin/python", "-I", Path(__file__).with_name("programs") / program, *arguments]
    own = {name: value for name, value in os.environ.items() if not name.startswith(("ANTHROPIC_", "OPENAI_"))}
    done = subprocess.run(command, env=own | OFFLINE, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def test_langchain_invokes_streams_calls_tools_and_structures(scripted_server):
    seen = run("langchain_app.py", scripted_server.url, KEY)
    assert seen["texts"] == [["Hello there, friend.", 4]] * 2
    assert seen["calls"] == [[list(call) for call in CALLS]] * 2
    assert seen["after the tools"] == "Hello there, friend."
    assert len(seen["structured"]) == 2 and set(seen["structured"]) <= {"Oslo", "Lima"}


def test_the_anthropic_sdk_completes_tool_loops_and_every_event_fits_its_types(scripted_server):
    seen = run("anthropic_app.py", scripted_server.url, KEY)
    assert seen["texts"] == ["Hello there, friend."] * 2 and seen["cities"] == ["Oslo", "Lima"] * 2
    assert seen["events"] == [
        *("content_block_start", "content_block_stop", "input_json_delta", "message_delta", "message_start"),
        *("message_stop", "signature_delta", "text_delta", "thinking_delta"),
    ]
    assert seen["lengths"][0] == seen["lengths"][1] > 0


def test_the_agents_sdk_completes_a_tool_loop(scripted_server):
    seen = run("agents_app.py", scripted_server.url, KEY)
    assert seen["texts"] == ["Hello there, friend."] * 3 and seen["calls"] >= 3


def test_pydantic_ai_completes_a_tool_loop_on_both_apis(scripted_server):
    runs = run("pydantic_ai_app.py", scripted_server.url, KEY)
    assert [each["id"] for each in runs] == ["resp", "msg"]
    assert all(each["texts"] == ["Hello there, friend."] * 2 and each["calls"] >= 2 for each in runs)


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
