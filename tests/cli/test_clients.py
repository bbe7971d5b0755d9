"""`chat`, `complete` and `bench`, over HTTP and gRPC."""

import json
import os

import pytest

from tests.support.servers import free_port
from tokenyard.cli.commands.clients.bench import percentiles, token_gaps
from tokenyard.cli.commands.clients.client_settings import PromptSettings, TargetSettings
from tokenyard.cli.commands.clients.talk import complete


@pytest.fixture(params=["http", "grpc"])
def url(request, smol_server):
    return f"--url={smol_server.url}" if request.param == "http" else f"--url=grpc://{smol_server.grpc_address}"


def output(processes, *arguments, **options):
    process = processes.start(*arguments, **options)
    assert process.wait() == 0, process.output
    return process.output


def test_complete_continues_a_text(processes, url):
    assert (
        output(processes, "complete", url, "-q", "One, two, three,", "--temperature=0", "--max-tokens=3")
        == " four, five\n"
    )


def test_a_quick_prompt_is_sent_even_if_it_is_only_white_space(smol_server, capsys):
    complete(TargetSettings(url=smol_server.url), PromptSettings(quick=" ", max_tokens=1, temperature=0))
    assert capsys.readouterr().out.endswith("\n")


@pytest.mark.slow
def test_chat_sends_the_whole_conversation(processes, smol_server, url, tmp_path):
    messages, expected = [{"role": "system", "content": "Be brief."}], ""
    for line in ("My name is Oak.", "What is my name?"):
        messages.append({"role": "user", "content": line})
        reply = smol_server.openai.chat.completions.create(model="smol", messages=messages, seed=4, max_tokens=12)
        messages.append(reply.choices[0].message.model_dump())
        expected += reply.choices[0].message.content + "\n"
    (tmp_path / "typed").write_text("My name is Oak.\n\nWhat is my name?\n")
    with (tmp_path / "typed").open() as typed:
        flags = ["--system-prompt=Be brief.", "--seed=4", "--max-tokens=12"]
        assert output(processes, "chat", url, *flags, stdin=typed) == expected


@pytest.mark.slow
def test_bench_counts_what_was_served(processes, url):
    flags = ["--num-prompts=5", "--max-concurrency=2", "--random-input-len=7", "--random-output-len=6"]
    figures = json.loads(output(processes, "bench", url, *flags, "--vocab-size=49152", "--json"))
    assert (figures["requests"], figures["prompt_tokens"], figures["output_tokens"]) == (5, 35, 30)
    assert 0 < figures["first_token_ms"]["p50"] < figures["whole_request_ms"]["p50"]
    assert "between tokens" in output(processes, "bench", url, *flags, "--request-rate=100")


def test_percentiles_go_by_nearest_rank():
    assert percentiles(list(range(200, 0, -1))) == {"p50": 100_000, "p90": 180_000, "p99": 198_000}


def test_the_tokens_of_one_chunk_share_the_wait_for_it():
    assert token_gaps([(1.0, 1), (2.0, 1), (8.0, 3)], 5) == [1, 2, 2, 2]
    assert token_gaps([(1.0, 1), (5.0, 1), (13.0, 1)], 9) == [1, 2]
    assert token_gaps([(1.0, 1)], 9) == []


@pytest.mark.slow
def test_a_refusal_is_diagnosed(processes, url):
    assert "temperature: it must be at least 0" in processes.diagnosis("complete", url, "-q", "a", "--temperature=-1")
    assert "maximum context length" in processes.diagnosis("bench", url, "--random-input-len=3000", "--num-prompts=1")


@pytest.mark.parametrize(
    "command", [("complete", "-q", "Once"), ("bench", "--num-prompts=1", "--random-output-len=2")], ids=lambda c: c[0]
)
def test_a_reader_that_leaves_ends_the_command_quietly(processes, url, command):
    reading, writing = os.pipe()
    os.close(reading)
    process = processes.start(*command, url, stdout=writing)
    os.close(writing)
    assert (process.wait(), process.output) == (141, "")


@pytest.mark.parametrize("key", ["secret\r", "secreté"])
def test_a_key_that_cannot_be_sent_is_diagnosed_and_not_shown(processes, url, key):
    said = processes.diagnosis("complete", url, "-q", "a", "--api-key", key)
    assert "cannot send --api-key" in said and "secret" not in said


def test_a_prompt_that_is_not_utf8_is_diagnosed(processes, url, tmp_path):
    assert "is not UTF-8" in processes.diagnosis("complete", url, "-q", os.fsdecode(b"caf\xe9"))
    (tmp_path / "typed").write_bytes(b"caf\xe9\n")
    with (tmp_path / "typed").open() as typed:
        assert "is not UTF-8" in processes.diagnosis("chat", url, stdin=typed, env={"PYTHONIOENCODING": "utf-8:strict"})


@pytest.mark.parametrize("scheme", ["http", "grpc"])
def test_a_server_that_is_not_there_is_diagnosed(processes, scheme):
    assert "tokenyard serve" in processes.diagnosis("chat", f"--url={scheme}://127.0.0.1:{free_port()}", "-q", "a")
