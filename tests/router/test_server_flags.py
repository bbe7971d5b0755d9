"""Flags of vLLM's that change how requests are served."""

import contextlib
import json

import grpc
import pytest
import torch

from tests.support.checkpoints import TOKENS, load_oracle
from tests.support.servers import Processes, read_response, wait_for
from tokenyard.protocol.inference_pb2 import DetokenizeRequest

COMPLETIONS = "/v1/completions"


@pytest.fixture(scope="module")
def server(long_model):
    flags = ["--max-logprobs=200", "--enable-request-id-headers", "--scheduling-policy=fcfs", "--max-num-seqs=1"]
    with Processes() as processes:
        yield processes.serve(long_model, *flags, "--enable-log-requests", "--dtype=float32")


def returned_id(front, path, body=None, **headers):
    with contextlib.closing(front.send(path, body, {name.replace("_", "-"): v for name, v in headers.items()})) as sent:
        response = sent.getresponse()
        return response.headers["X-Request-Id"], response.read().decode()


@pytest.mark.slow
def test_max_logprobs_raises_the_limit_and_the_values_are_transformers(server, tiny):
    request = {"prompt": [1, 2, 3], "max_tokens": 1, "return_tokens_as_token_ids": True}
    choice = server.complete(**request, logprobs=200, prompt_logprobs=150)["choices"][0]
    with torch.no_grad():
        expected = load_oracle(tiny)(torch.tensor([[1, 2, 3]])).logits[0].log_softmax(-1)[:, :TOKENS]
    values, ids = expected[2].topk(200)
    top = {f"token_id:{token}": value for token, value in zip(ids.tolist(), values.tolist(), strict=True)}
    assert choice["logprobs"]["top_logprobs"][0] == pytest.approx(top, abs=1e-3)
    assert set(map(int, choice["prompt_logprobs"][1])) == {2, *expected[0].topk(150).indices.tolist()}
    error = server.call(COMPLETIONS, request | {"logprobs": 201})[1]["error"]["message"]
    assert error == "logprobs: it must be at least 0 and at most 200, not 201; --max-logprobs sets that limit"


def test_every_response_has_a_request_id_and_it_is_the_answers(server):
    body = {"prompt": "hi", "max_tokens": 1}
    for stream in (False, True):
        made, text = returned_id(server, COMPLETIONS, body | {"stream": stream})
        assert f'"id":"cmpl-{made}"' in text
    assert returned_id(server, "/nothing")[0] and returned_id(server, "/health", X_Request_Id="probe")[0] == "probe"
    assert returned_id(server, COMPLETIONS, body | {"request_id": "a\r\nb: 木"})[0] == "a%0D%0Ab: %E6%9C%A8"


def test_without_the_flag_the_header_is_still_used_and_returned(tiny_server):
    body = {"prompt": "hi", "max_tokens": 1, "request_id": "lost"}
    own, text = returned_id(tiny_server, COMPLETIONS, body, X_Request_Id="ticket-42")
    assert (own, json.loads(text)["id"]) == ("ticket-42", "cmpl-ticket-42")
    assert returned_id(tiny_server, COMPLETIONS, body)[0] is None


def test_first_come_first_served_ignores_priorities(server):
    running, waiting = server.stream(prompt="hi", max_tokens=1 << 19, ignore_eos=True).read(1), []
    for name, priority in (("early", 5), ("urgent", -5)):
        body = {"prompt": "hi", "max_tokens": 200, "ignore_eos": True, "priority": priority, "request_id": name}
        waiting.append(server.send(COMPLETIONS, body | {"stream": True}))
        wait_for(lambda: server.metric("vllm:num_requests_waiting") == len(waiting), "it to wait")
    running.close()
    assert [read_response(each)[0] for each in waiting] == [200, 200]
    server.process.expect(r"(?s)cmpl-early: length.*cmpl-urgent: length")


@pytest.mark.slow
def test_a_lower_max_logprobs_and_max_new_tokens_are_caps(processes, tiny):
    front = processes.serve(tiny, "--max-logprobs=0", '--override-generation-config={"max_new_tokens": 5}')
    for asked, expected in [({}, 5), ({"max_tokens": 3}, 3), ({"max_tokens": 10**6, "min_tokens": 9}, 5)]:
        (choice,) = front.complete(prompt="hi", ignore_eos=True, logprobs=0, **asked)["choices"]
        assert (len(choice["token_ids"]), choice["finish_reason"]) == (expected, "length")
    body = {"messages": [{"role": "user", "content": "hi"}], "logprobs": True, "top_logprobs": 1}
    assert front.call("/v1/chat/completions", body)[1]["error"]["param"] == "top_logprobs"


def test_the_log_follows_a_request_by_its_id_and_says_why_it_was_refused(server):
    for name, fields in [
        ("fine", {}),
        ("typed", {"top_p": "x"}),
        ("ranged", {"top_p": 5}),
        ("lost", {"model": "other"}),
    ]:
        server.call(COMPLETIONS, {"prompt": "hi", "max_tokens": 1, "request_id": f"ticket-{name}"} | fields)
    server.call("/v1/nothing", None, {"X-Request-Id": "ticket-astray"})
    with pytest.raises(grpc.RpcError):
        server.grpc.Detokenize(DetokenizeRequest(token_ids=[-1]), metadata=[("x-request-id", "ticket-call")])
    for line in (
        r"cmpl-ticket-fine: length after .* on 127.0.0.1:\d+",
        "ticket-typed: invalid for POST '/v1/completions': top_p: it must be a number, not …",
        "cmpl-ticket-ranged: invalid .*: top_p: it must be above 0",
        "cmpl-ticket-lost: not_found .*model: … is not served here",
        "ticket-astray: not_found for GET '/v1/nothing'",
        "ticket-call: invalid for Detokenize: token_ids: -1",
    ):
        server.process.expect(line)


def test_the_times_of_vllms_dashboard_add_up(server):
    def totals():
        names = ("prefill_time_seconds", "decode_time_seconds", "inference_time_seconds", "max_num_generation_tokens")
        return [server.metric(f"vllm:request_{name}_sum") for name in names]

    before = totals()
    server.complete(prompt="hi", n=2, max_tokens=7, ignore_eos=True)
    prefill, decode, inference, longest = (now - then for now, then in zip(totals(), before, strict=True))
    assert prefill > 0 and prefill + decode == pytest.approx(inference) and longest == 7
