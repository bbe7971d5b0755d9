"""The queue, credit and cancellation, and services that come and go."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.checkpoints import edit_json
from tests.support.servers import Processes, free_port, read_response, wait_for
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


@pytest.mark.parametrize("victim", ["worker", "tokenizer"])
def test_services_start_in_any_order_and_a_lost_one_fails_its_requests_and_comes_back(processes, long_model, victim):
    ports = {"tokenizer": free_port(), "worker": free_port()}
    router = processes.router(*(f"127.0.0.1:{port}" for port in ports.values()))
    health = health_pb2_grpc.HealthStub(router.channel)
    assert router.call("/health")[0] == router.call("/v1/completions", SHORT)[0] == 503
    assert health.Check(health_pb2.HealthCheckRequest()).status == health_pb2.HealthCheckResponse.NOT_SERVING
    services = {name: processes.service(name, long_model, f"--port={port}") for name, port in ports.items()}
    router.await_health(200)
    before = router.complete(**SHORT)["choices"]

    streaming, whole = open_stream(router, ENDLESS), router.send("/v1/completions", ENDLESS)
    streaming.response.readline()
    services[victim].popen.kill()
    assert f"the {victim} that was serving this request was lost".encode() in streaming.response.read()
    assert read_response(whole)[0] == router.call("/health")[0] == 503

    again = processes.service(victim, long_model, f"--port={ports[victim]}")
    router.await_health(200)
    assert router.complete(**SHORT)["choices"] == before
    again.popen.kill()  # Idle, this time.
    router.await_health(503)
    lost = f"Cannot use the {victim} at 127.0.0.1:{ports[victim]}: the connection was lost. Trying"
    wait_for(lambda: router.process.output.count(lost) == 2, "both losses to be reported")


def test_sampling_defaults_come_from_the_generation_config(processes, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "generation_config.json", top_k=1)
    server = processes.serve(folder)
    greedy = server.complete(prompt="Oak")["choices"]
    assert server.complete(prompt="Oak", temperature=5, seed=1)["choices"] == greedy
    assert server.complete(prompt="Oak", temperature=5, seed=1, top_k=0)["choices"] != greedy
