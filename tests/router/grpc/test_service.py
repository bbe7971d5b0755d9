import json
import subprocess

import grpc
import pytest

from tests.support.programs import need
from tokenyard.protocol import inference_pb2 as api


def grpcurl(address, *arguments, body=None):
    data = ["-d", json.dumps(body)] if body is not None else []
    command = [need("grpcurl"), "-plaintext", *data, address, *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout


def test_grpcurl_streams_an_answer_by_reflection(smol_server):
    body = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "sampling": {"temperature": 0}}
    output = grpcurl(smol_server.grpc_address, "tokenyard.v1.Inference/Generate", body=body)
    replies = json.loads("[" + output.replace("}\n{", "},{") + "]")
    assert "".join(reply.get("text", "") for reply in replies) == "The capital of France is Paris."
    assert [reply.get("finish_reason") for reply in replies] == [None] * (len(replies) - 1) + ["stop"]
    assert len(replies) > 1 and replies[-1]["usage"]["completion_tokens"] == 8


@pytest.mark.slow
def test_every_service_has_health_and_reflection(processes, tiny):
    tokenizer, worker = processes.service("tokenizer", tiny), processes.service("worker", tiny)
    router = processes.router(tokenizer.address, worker.address)
    router.await_health(200)
    for name, address in (
        ("Inference", router.grpc_address),
        ("Tokenizer", tokenizer.address),
        ("Worker", worker.address),
    ):
        assert "stream .tokenyard.v1." in grpcurl(address, "describe", f"tokenyard.v1.{name}")
        for service in ("", "liveness", f"tokenyard.v1.{name}"):
            assert '"SERVING"' in grpcurl(address, "grpc.health.v1.Health/Check", body={"service": service})


@pytest.mark.parametrize("sampling", [{"temperature": 0}, {"seed": 0}, {"seed": 0, "temperature": 2, "top_k": 9}])
def test_both_apis_give_the_same_answer_and_zero_is_a_value(tiny_server, sampling):
    sampling = sampling | {"max_tokens": 30, "logprobs": 0}
    replies = list(tiny_server.grpc.Generate(api.GenerateRequest(prompt="Oak", sampling=sampling)))
    (choice,) = tiny_server.complete(prompt="Oak", **{"temperature": None} | sampling)["choices"]
    assert "".join(reply.text for reply in replies) == choice["text"]
    assert [token for reply in replies for token in reply.token_ids] == choice["token_ids"]
    assert [e.chosen.logprob for reply in replies for e in reply.logprobs] == choice["logprobs"]["token_logprobs"]


def test_tokenize_detokenize_and_model_information(smol_server):
    ids = smol_server.grpc.Tokenize(api.TokenizeRequest(prompt="red, teal, gold")).token_ids
    assert ids == [455, 28, 543, 272, 28, 4231]
    for skip, end in ((False, "<|im_end|>"), (True, "")):
        request = api.DetokenizeRequest(token_ids=[*ids, 2], skip_special_tokens=skip)
        assert smol_server.grpc.Detokenize(request).text == "red, teal, gold" + end
    info = smol_server.grpc.GetModelInfo(api.GetModelInfoRequest(model="alias"))
    assert (info.names, info.max_model_len, info.vocab_size, info.dtype) == (["smol", "alias"], 2048, 49152, "bfloat16")
    assert info.backend.startswith("cpu (")


@pytest.mark.parametrize(
    ("method", "fields", "code", "start"),
    [
        ("Generate", {}, "INVALID_ARGUMENT", "prompt: "),
        ("Generate", {"prompt": "a", "token_ids": [1]}, "INVALID_ARGUMENT", "token_ids: "),
        ("Generate", {"token_ids": [-1]}, "INVALID_ARGUMENT", "token_ids: "),
        ("Generate", {"prompt": "a", "sampling": {"temperature": float("nan")}}, "INVALID_ARGUMENT", "temperature: "),
        ("Generate", {"prompt": "a", "sampling": {"max_tokens": 0}}, "INVALID_ARGUMENT", "max_tokens: "),
        ("Generate", {"messages": [{"role": "x" * 99_999}]}, "INVALID_ARGUMENT", "messages[0].role: "),
        ("Generate", {"prompt": "a" * (5 << 20)}, "INVALID_ARGUMENT", "prompt: "),
        ("Generate", {"prompt": "a" * (17 << 20)}, "INVALID_ARGUMENT", "prompt: but for images"),
        ("Generate", {"prompt": "a" * (97 << 20)}, "RESOURCE_EXHAUSTED", ""),
        ("Generate", {"prompt": "a", "model": "other"}, "NOT_FOUND", "model: "),
        ("Generate", {"messages": [{}] * 4097}, "INVALID_ARGUMENT", "messages: it has 4097 entries"),
        ("Generate", {"prompt": "a", "cache_salt": "s" * 1025}, "INVALID_ARGUMENT", "cache_salt: "),
        ("Tokenize", {"prompt": "a", "messages": [{}]}, "INVALID_ARGUMENT", "messages: give exactly one"),
        ("Tokenize", {"messages": [{}] * 4097}, "INVALID_ARGUMENT", "messages: it has 4097 entries"),
        ("Tokenize", {"prompt": "a" * 131_072}, "INVALID_ARGUMENT", "prompt: the limit of Tokenize is 131072"),
        ("Detokenize", {"token_ids": [1] * 131_073}, "INVALID_ARGUMENT", "token_ids: it has 131073 entries"),
        ("Detokenize", {"token_ids": [258]}, "INVALID_ARGUMENT", "token_ids: "),
        ("GetModelInfo", {"model": "other"}, "NOT_FOUND", "model: "),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_bad_call_gets_a_status_that_names_the_field(tiny_server, method, fields, code, start):
    with pytest.raises(grpc.RpcError) as caught:
        list(getattr(tiny_server.grpc, method)(getattr(api, f"{method}Request")(**fields)))
    assert caught.value.code().name == code and caught.value.details().startswith(start)


@pytest.mark.parametrize(
    "wire", [b"\xff\xff\xff", b"\x12\x02\xc3\x28", b"\x13" * 400_000], ids=["cut", "utf8", "groups"]
)
def test_bytes_that_are_not_a_request_are_refused_as_such(tiny_server, wire):
    with pytest.raises(grpc.RpcError, match=r"(?s)INVALID_ARGUMENT.*not a valid tokenyard\.v1\.GenerateRequest"):
        list(tiny_server.channel.unary_stream("/tokenyard.v1.Inference/Generate")(wire))


def test_no_call_of_a_burst_is_cancelled(tiny_server):
    calls = [tiny_server.grpc.GetModelInfo.future(api.GetModelInfoRequest()) for _ in range(3000)]
    assert {call.code() for call in calls} == {grpc.StatusCode.OK}
