"""The queue, credit and cancellation, and services that come and go."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.support.checkpoints import edit_json
from tests.support.servers import Processes, wait_for
from tokenyard.protocol import inference_pb2 as api

# It would take hours, so whatever runs after it proves that it was cancelled.
ENDLESS = {"prompt": [1], "max_tokens": 1_000_000, "ignore_eos": True}
ENDLESS_CALL = api.GenerateRequest(token_ids=[1], sampling={"max_tokens": 1_000_000, "ignore_eos": True})
SHORT = {"prompt": [2], "max_tokens": 2}


@pytest.fixture(scope="module")
def long_model(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("long") / "model")
    edit_json(folder / "config.json", max_position_embeddings=1 << 20)
    return folder


@pytest.fixture(scope="module")
def narrow(long_model):
    """One request runs, one waits in the worker, and two in the router."""
    with Processes() as processes:
        yield processes.serve(long_model, "--max-num-seqs=1", "--max-queued-requests=2", "--cpu-threads=1")


def open_stream(front, body):
    """Return the connection once the request is accepted, or None if the queue is full."""
    connection = front.send("/v1/completions", body | {"stream": True})
    connection.response = connection.getresponse()
    assert connection.response.status in (200, 429)
    return connection if connection.response.status == 200 else None


def test_a_client_that_leaves_mid_stream_frees_its_place(narrow):
    connection = open_stream(narrow, ENDLESS)
    assert connection.response.readline().startswith(b"data: ")
    connection.close()
    call = narrow.grpc.Generate(ENDLESS_CALL)
    assert next(call).token_ids
    call.cancel()
    assert narrow.complete(**SHORT)["usage"]["completion_tokens"] == 2


def test_a_full_queue_refuses_and_those_who_leave_it_make_room(narrow):
    running, in_worker = (wait_for(lambda: open_stream(narrow, ENDLESS), "room") for _ in range(2))
    queued = wait_for(lambda: open_stream(narrow, ENDLESS), "room")
    unstreamed = narrow.send("/v1/completions", ENDLESS)

    def is_full():
        return narrow.call("/v1/completions", SHORT | {"max_tokens": 0})[0] == 429  # A probe that never queues.

    wait_for(is_full, "the queue to fill")
    with pytest.raises(grpc.RpcError) as caught:
        next(narrow.grpc.Generate(ENDLESS_CALL))
    assert caught.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    unstreamed.close()
    last = wait_for(lambda: open_stream(narrow, SHORT), "room")
    for connection in (queued, in_worker, running):
        connection.close()
    assert b'"finish_reason":"length"' in last.response.read()


def test_a_stop_string_ends_the_workers_work(narrow):
    first = narrow.complete(**ENDLESS, allowed_token_ids=[64], stop="aaa")
    assert first["usage"]["completion_tokens"] == 3
    assert narrow.complete(**SHORT)["usage"]["completion_tokens"] == 2


def test_a_crowd_on_two_small_workers_gets_the_plain_answers(processes, tiny):
    flags = ("--max-num-seqs=4", "--num-gpu-blocks-override=8", "--cpu-threads=1")
    workers = [processes.service("worker", tiny, *flags) for _ in range(2)]
    router = processes.router(processes.service("tokenizer", tiny).address, *(worker.address for worker in workers))
    for worker in workers:
        worker.expect("is ready")
    router.await_health(200)

    def ask(seed):
        request = {"prompt": "ab" * (seed % 30 + 1), "max_tokens": 60, "stop": ["e", "zz"], "logprobs": 1}
        return router.complete(**request, temperature=1, seed=seed)["choices"]

    with ThreadPoolExecutor(60) as pool:
        assert list(pool.map(ask, range(120))) == [ask(seed) for seed in range(120)]


def test_sampling_defaults_come_from_the_generation_config(processes, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "generation_config.json", top_k=1)
    server = processes.serve(folder)
    greedy = server.complete(prompt="Oak")["choices"]
    assert server.complete(prompt="Oak", temperature=5, seed=1)["choices"] == greedy
    assert server.complete(prompt="Oak", temperature=5, seed=1, top_k=0)["choices"] != greedy
