"""--skip-tokenizer-init: token ids in, token ids out."""

import asyncio
import json
import re
import shutil
import subprocess

import grpc
import pytest

from tests.support.checkpoints import EOS, RAGGED
from tests.support.programs import need
from tests.support.servers import Processes
from tokenyard.cli.commands.clients.client_settings import TargetSettings
from tokenyard.cli.commands.clients.connections import connect
from tokenyard.protocol import inference_pb2 as api

WHY = "needs a tokenizer, and this server runs with --skip-tokenizer-init"


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    for name in ("config.json", "model.safetensors"):
        shutil.copy(tiny / name, folder)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with Processes() as processes:
        yield processes.serve(folder, "--skip-tokenizer-init")


@pytest.fixture(params=["http", "grpc"])
def url(request, server):
    return server.url if request.param == "http" else f"grpc://{server.grpc_address}"


def test_no_tokenizer_runs_and_every_row_of_the_embedding_is_a_token(server):
    assert server.process.children().keys() == {"router", "worker"} and server.call("/health")[0] == 200
    last = RAGGED["vocab_size"] - 1
    assert server.complete(prompt=[last], logit_bias={last: 100}, max_tokens=1)["choices"][0]["token_ids"] == [last]


def test_both_apis_give_the_usual_ids_with_no_text_and_name_tokens_by_id(server, tiny_server):
    sampling = {"temperature": 0, "max_tokens": 20, "logprobs": 2, "allowed_token_ids": list(range(256))}
    (usual,), (choice,) = (each.complete(prompt=[5, 6], **sampling)["choices"] for each in (tiny_server, server))
    names = [f"token_id:{token}" for token in usual["token_ids"]]
    assert (choice["token_ids"], choice["text"], choice["logprobs"]["tokens"]) == (usual["token_ids"], "", names)
    assert all(re.fullmatch(r"token_id:\d+", name) for top in choice["logprobs"]["top_logprobs"] for name in top)
    replies = list(server.grpc.Generate(api.GenerateRequest(token_ids=[5, 6], sampling=sampling)))
    assert [entry.chosen.token for reply in replies for entry in reply.logprobs] == names
    assert not any(reply.text for reply in replies) and replies[-1].usage.completion_tokens == 20


def test_the_models_end_token_still_ends_an_answer(server):
    (choice,) = server.complete(prompt=[1], logit_bias={EOS: 100})["choices"]
    assert (choice["token_ids"], choice["finish_reason"]) == ([EOS], "stop")


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("prompt", "hi"),
        ("messages", [{"role": "user", "content": "hi"}]),
        ("stop", "a"),
        ("add_special_tokens", True),
        ("include_stop_str_in_output", True),
        ("skip_special_tokens", False),
    ],
)
def test_a_field_that_needs_a_tokenizer_is_refused_by_name(server, field, value):
    path, body = ("/v1/chat/completions", {}) if field == "messages" else ("/v1/completions", {"prompt": [1]})
    status, reply = server.call(path, body | {field: value})
    assert (status, reply["error"]["param"]) == (400, field) and WHY in reply["error"]["message"]


@pytest.mark.parametrize(("method", "fields"), [("Tokenize", {"prompt": "a"}), ("Detokenize", {"token_ids": [1]})])
def test_a_call_that_needs_a_tokenizer_is_refused_by_name(server, method, fields):
    with pytest.raises(grpc.RpcError) as caught:
        getattr(server.grpc, method)(getattr(api, f"{method}Request")(**fields))
    assert (caught.value.code().name, caught.value.details()) == ("INVALID_ARGUMENT", f"{method}: it {WHY}")


def test_what_the_ready_message_prints_works_when_pasted(server):
    need("curl")
    commands = server.process.expect(r"(?s)  (curl .*?)\n  ([^\n]*tokenyard bench [^\n]*)\n").groups()
    curl, bench = (subprocess.run(each, shell=True, capture_output=True, check=True).stdout for each in commands)
    assert json.loads(curl)["choices"][0]["token_ids"] and b" 0 failed" in bench


@pytest.mark.slow
def test_bench_measures_it(processes, url):
    process = processes.start("bench", f"--url={url}", "--vocab-size=301", "--num-prompts=4", "--json")
    assert process.wait() == 0, process.output
    figures = json.loads(process.output)
    assert (figures["prompt_tokens"], figures["output_tokens"]) == (512, 512) and figures["between_tokens_ms"][
        "p50"
    ] > 0


@pytest.mark.slow
def test_a_client_counts_every_token_however_they_are_chunked(url):
    async def count():
        async with connect(TargetSettings(url)) as connection:
            return sum(
                [chunk.tokens async for chunk in connection.stream([1], {"max_tokens": 900, "ignore_eos": True})]
            )

    assert asyncio.run(count()) == 900


@pytest.mark.slow
def test_a_router_alone_needs_only_a_worker(processes, folder):
    router = processes.router(None, processes.service("worker", folder).address)
    router.process.expect("tokenyard bench --vocab-size 301")
    assert router.complete(prompt=[1], max_tokens=1)["choices"][0]["token_ids"]


@pytest.mark.slow
def test_naming_a_tokenizer_as_well_is_diagnosed(processes, tiny):
    for command in (("serve", tiny, f"--tokenizer={tiny}"), ("router", "--tokenizer-address=127.0.0.1:1")):
        assert "cannot be used together" in processes.diagnosis(*command, "--skip-tokenizer-init")
