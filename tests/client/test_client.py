"""Both clients take the same tests, against a real server."""

import asyncio
import functools
import inspect
import json
import math
import pickle
import subprocess
import sys

import pytest
import trustme
from grpc import StatusCode

import tokenyard
from tests.support.scripted import CALLS, KEY, MARKUP, THOUGHT
from tests.support.servers import free_port, wait_for
from tokenyard.client.requests import Options, make_request
from tokenyard.protocol import common_pb2
from tokenyard.protocol.inference_pb2 import GenerateRequest

WEATHER = {"name": "weather", "parameters": {"type": "object", "properties": {"city": {"type": "string"}}}}


class Blocking:
    """An asynchronous client or stream, behind the interface of its twin."""

    def __init__(self, inner, runner):
        self._inner, self._runner = inner, runner

    def __getattr__(self, name):
        async def call(*arguments, **options):
            result = getattr(self._inner, name)(*arguments, **options)
            result = await result if inspect.isawaitable(result) else result
            return Blocking(result, self._runner) if hasattr(result, "__anext__") else result

        return lambda *arguments, **options: self._runner.run(call(*arguments, **options))

    def __iter__(self):
        return self

    def __next__(self):
        try:
            return self.__getattr__("__anext__")()
        except StopAsyncIteration:
            raise StopIteration from None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.__getattr__("__aexit__")()


@pytest.fixture(params=["sync", "async"])
def connect(request):
    opened = []

    def connect(*arguments, **options):
        if request.param == "sync":
            opened.append(tokenyard.Client(*arguments, **options))
        else:
            opened.append(Blocking(tokenyard.AsyncClient(*arguments, **options), runner))
        return opened[-1]

    with asyncio.Runner() as runner:
        yield connect
        for client in opened:
            client.close()


@pytest.fixture
def client(connect, scripted_server):
    return connect(scripted_server.grpc_address, api_key=KEY)


def say(text):
    return [{"role": "user", "content": text}]


def refusal(call, *arguments, **options):
    with pytest.raises(tokenyard.ClientError) as caught:
        call(*arguments, **options)
    return caught.value


def await_idle(server):
    with tokenyard.Client(server.grpc_address, api_key=KEY) as watcher:
        wait_for(lambda: not (worker := watcher.status().workers[0]).answers and not worker.load.running, "the end")


def test_a_text_its_ids_and_a_conversation_are_answered(client):
    for prompt in ("[greet]", client.tokenize("[greet]"), say("[greet]")):
        answer = client.generate(prompt, seed=None)
        assert (answer.text, answer.finish_reason, answer.usage.completion_tokens) == (
            "Hello there, friend.",
            "stop",
            4,
        )
    assert client.generate("[greet]", stop=", f").text == "Hello there"
    assert client.detokenize(client.tokenize("Élan")) == "<s>Élan"
    assert client.detokenize(client.tokenize("Élan"), skip_special_tokens=True) == "Élan"
    assert client.model_info().names == ["scripted"] and client.status().ready


def test_n_answers_equal_those_of_the_http_api(connect, tiny_server):
    options = {"seed": 3, "temperature": 1, "max_tokens": 9, "logprobs": 2, "ignore_eos": True}
    expected = tiny_server.complete(prompt="Oak", n=3, **options)
    client = connect(tiny_server.grpc_address)
    answers = client.sample("Oak", 3, prompt_logprobs=1, **options)
    assert len({tuple(answer.token_ids) for answer in answers}) == 3
    for answer, choice in zip(answers, expected["choices"], strict=True):
        assert (answer.index, answer.text, answer.token_ids) == (choice["index"], choice["text"], choice["token_ids"])
        assert [each.chosen.logprob for each in answer.logprobs] == pytest.approx(choice["logprobs"]["token_logprobs"])
        assert [each.chosen.token for each in answer.prompt_logprobs] == ["O", "a", "k"]
        assert answer.usage.completion_tokens == 27
    with client.stream("Oak", 3, prompt_logprobs=1, **options) as stream:
        assert "".join(piece.text for piece in stream if piece.index == 1) == answers[1].text
    assert stream.answers() == answers


def test_reasoning_comes_apart_from_the_text(client):
    answer = client.generate(say("[think]"))
    assert (answer.reasoning, answer.text) == (THOUGHT, MARKUP)


def test_tool_calls_are_joined_and_can_be_sent_back(client):
    answer = client.generate(say("[call]"), tools=[{"type": "function", "function": WEATHER}])
    assert [(call.name, json.loads(call.arguments)) for call in answer.tool_calls] == CALLS
    assert answer.finish_reason == "tool_calls" and len({call.id for call in answer.tool_calls}) == 2
    results = [{"role": "tool", "tool_call_id": call.id, "content": "rain"} for call in answer.tool_calls]
    calls = [
        {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}} for call in answer.tool_calls
    ]
    for turn in (answer, {"role": "assistant", "content": None, "tool_calls": calls}):
        ids = client.tokenize([*say("?"), turn, *results], tools=[WEATHER], chat_template_kwargs={"greeting": "Hi"})
        assert client.detokenize(ids).endswith(
            'Hi;user:?;assistant:weather{"city": "Oslo"}weather{"city": "Lima"};tool:rain;tool:rain'
        )


@pytest.mark.parametrize(
    ("constraint", "text"),
    [
        ({"json_schema": {"const": {"a": 1}}}, '{"a":1}'),
        ({"json_object": True}, "{}"),
        ({"regex": "ab{2}"}, "abb"),
        ({"choice": "yes"}, "yes"),
        ({"grammar": 'start: "oak"'}, "oak"),
    ],
    ids=str,
)
def test_each_kind_of_structured_output(client, constraint, text):
    answer = client.generate("?", temperature=0, max_tokens=30, logit_bias={client.tokenize("}")[1]: 1}, **constraint)
    assert answer.text.replace(" ", "") == text


@pytest.mark.parametrize("ending", ["the block", "the client"])
def test_closing_ends_the_work_and_is_not_taken_for_the_answers_end(client, scripted_server, ending):
    with client.stream("[forever]") as stream:
        assert next(stream).text.startswith("tick")
        if ending == "the client":
            client.close()
            await_idle(scripted_server)
            assert refusal(client.status).code == StatusCode.CANCELLED
    await_idle(scripted_server)
    assert refusal(list, stream).code == StatusCode.CANCELLED
    assert stream.answers()[0].text.startswith("tick") and not stream.answers()[0].finish_reason


def test_a_cancelled_task_ends_its_answer(scripted_server):
    async def main():
        async with tokenyard.AsyncClient(scripted_server.grpc_address, api_key=KEY) as client:
            task = asyncio.create_task(client.generate("[forever]"))
            while not (await client.status()).workers[0].answers:
                assert not task.done()
            task.cancel()
            with pytest.raises(asyncio.CancelledError):
                await task
            await asyncio.to_thread(await_idle, scripted_server)

    asyncio.run(main())


def test_a_timeout_ends_the_call_and_a_call_may_have_its_own(connect, scripted_server):
    client = connect(scripted_server.grpc_address, api_key=KEY, timeout=0.05)
    assert refusal(client.generate, "[forever]").code == StatusCode.DEADLINE_EXCEEDED
    await_idle(scripted_server)
    assert client.generate("[forever]", max_tokens=400, timeout=math.inf).finish_reason == "length"


def test_a_refusal_has_its_code_and_the_servers_words(connect, client, scripted_server, monkeypatch):
    error = pickle.loads(pickle.dumps(refusal(client.generate, "a", top_p=2)))
    assert str(error).startswith("INVALID_ARGUMENT: ") and "top_p: it must be" in error.message
    at_server = functools.partial(connect, scripted_server.grpc_address)
    assert refusal(at_server(api_key="wrong").model_info).code == StatusCode.UNAUTHENTICATED
    monkeypatch.setenv("VLLM_API_KEY", f"{KEY}\nanother\n")
    assert refusal(at_server(model="absent").tokenize, "a").code == StatusCode.NOT_FOUND
    error = refusal(connect(f"127.0.0.1:{(port := free_port())}").generate, "a")
    assert error.code == StatusCode.UNAVAILABLE and str(port) in error.message


@pytest.mark.slow
def test_tls_trusts_only_the_authority_that_it_is_given(connect, processes, tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")
    flags = [f"--ssl-certfile={tmp_path}/own.pem"]
    address = f"grpcs://{processes.router(None, f'127.0.0.1:{free_port()}', flags=flags).grpc_address}"
    client = connect(address, ssl_ca_certs=tmp_path / "ca.pem")
    assert len(client.status().workers) == 1
    assert refusal(client.model_info).retry_after == 1
    assert refusal(connect(address).status).code == StatusCode.UNAVAILABLE


@pytest.mark.parametrize(
    ("prompt", "options", "start"),
    [
        (b"Oak", {}, "prompt: "),
        (say("a")[0], {}, "prompt: "),
        ([1 << 40], {}, "prompt: "),
        ("\ud800", {}, "prompt: "),
        (["Oak"], {}, "messages[0]: "),
        ([*say("a"), {"role": "user", "contents": "a"}], {}, "messages[1]: "),
        (say([{"type": "audio"}]), {}, "messages[0]: a part"),
        ([{"role": "assistant", "tool_calls": [{"name": "f"}]}], {}, "messages[0]: it lacks 'arguments'"),
        ([], {}, "prompt: it is empty"),
        ("a", {"allowed_token_ids": []}, "allowed_token_ids: it is empty"),
        ("a", {"cache_salt": ""}, "cache_salt: it is empty"),
        ("a", {"max_tokens": "9"}, "max_tokens: "),
        ("a", {"json_schema": {"const": math.nan}}, "json_schema: "),
        ("a", {"regex": "a", "choice": ["a"]}, "choice: it cannot be given with regex"),
        (say("a"), {"tools": [{"title": "f"}]}, "tools: "),
    ],
    ids=ascii,
)
def test_what_cannot_be_sent_is_refused_by_name(prompt, options, start):
    error = refusal(make_request, GenerateRequest, "", prompt, options)
    assert error.code == StatusCode.INVALID_ARGUMENT and error.message.startswith(start)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"address": "http://127.0.0.1:8000/v1"}, "address: give the server's gRPC port"),
        ({"api_key": "secret\n"}, "api_key: it holds"),
        ({"ssl_ca_certs": __file__}, "only a grpcs:// address"),
        ({"address": "grpcs://127.0.0.1:1", "ssl_ca_certs": __file__}, "no PEM certificate"),
    ],
)
def test_bad_settings_are_refused_at_once(settings, said):
    with pytest.raises(ValueError, match=said):
        tokenyard.Client(**settings)


def test_the_options_are_the_protocols_fields_and_no_others():
    kinds = (GenerateRequest, common_pb2.Sampling, common_pb2.ChatOptions, common_pb2.StructuredOutput)
    fields = {name for kind in kinds for name in kind.DESCRIPTOR.fields_by_name}
    elsewhere = {"model", "prompt", "messages", "token_ids", "n", "sampling", "chat", "structured_output"}
    assert fields - elsewhere == Options.__optional_keys__
    with pytest.raises(TypeError, match="no option 'temprature'"):
        make_request(GenerateRequest, "", "a", {"temprature": 0})


def test_zero_and_false_are_sent_and_images_keep_their_place():
    content = ["Which?", b"\x89PNG", {"type": "image_url", "image_url": {"url": "data:,"}}]
    request = make_request(GenerateRequest, "", say(content), {"temperature": 0, "parallel_tool_calls": False})
    assert request == GenerateRequest(
        messages=[{"role": "user", "parts": [{"text": "Which?"}, {"image": b"\x89PNG"}, {"image_url": "data:,"}]}],
        sampling={"temperature": 0},
        chat={"parallel_tool_calls": False},
    )


@pytest.mark.parametrize("names", [["reasoning"], ["reasoning_content"], ["reasoning", "reasoning_content"]])
def test_a_turns_reasoning_may_have_either_name(names):
    turn = {"role": "assistant", "content": "Yes."} | dict.fromkeys(names, "Hm")
    assert make_request(GenerateRequest, "", [turn], {}).messages[0].reasoning == "Hm"


def test_the_package_imports_nothing_until_a_client_is_named():
    code = "import sys, tokenyard; print('grpc' in sys.modules); tokenyard.Client; print(*sys.modules)"
    early, *imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert early == "False" and "grpc" in imported and not {"torch", "numpy", "aiohttp"}.intersection(imported)
