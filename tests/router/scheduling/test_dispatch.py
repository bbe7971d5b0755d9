"""The queue, credit, cancellation, priorities and deadlines."""

import itertools
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import openai
import pytest

from tests.support.checkpoints import edit_json
from tests.support.servers import Processes, wait_for
from tokenyard.protocol import inference_pb2 as api
from tokenyard.protocol.inference_pb2_grpc import InferenceStub

# It would take hours, so whatever runs after it proves that it was cancelled.
ENDLESS = {"prompt": [1], "max_tokens": 1_000_000, "ignore_eos": True}
ENDLESS_CALL = api.GenerateRequest(token_ids=[1], sampling={"max_tokens": 1_000_000, "ignore_eos": True})
SHORT = {"prompt": [2], "max_tokens": 2}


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


@pytest.mark.slow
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
    retry = dict(caught.value.trailing_metadata())
    assert int(retry["grpc-retry-pushback-ms"]) == 1000 * int(retry["retry-after"]) >= 1000
    with pytest.raises(openai.RateLimitError) as refused:
        narrow.openai.completions.create(model="", **SHORT)
    assert 1 <= int(refused.value.response.headers["Retry-After"]) <= 30
    unstreamed.close()
    last = wait_for(lambda: open_stream(narrow, SHORT), "room")
    for connection in (queued, in_worker, running):
        connection.close()
    assert b'"finish_reason":"length"' in last.response.read()


def await_idle(front):
    wait_for(lambda: front.metric("vllm:num_requests_running") + front.metric("vllm:num_requests_waiting") == 0, "idle")


def test_an_urgent_request_passes_a_full_queue_and_a_full_worker_and_changes_no_answer(narrow):
    await_idle(narrow)
    preemptions, seeded = narrow.metric("vllm:num_preemptions_total"), ENDLESS | {"seed": 1}
    running = narrow.stream(**seeded).read(1)
    in_worker, first, last = (narrow.stream(**ENDLESS) for _ in range(3))
    assert narrow.call("/v1/completions", SHORT)[0] == 429
    assert narrow.complete(**SHORT, priority=-1)["usage"]["completion_tokens"] == 2
    assert narrow.metric("vllm:num_preemptions_total") == preemptions + 1
    generated = narrow.metric("vllm:generation_tokens_total")
    wait_for(lambda: narrow.metric("vllm:generation_tokens_total") > generated + 10, "the first to go on")
    for stream in (in_worker, first, last, running.read(300)):
        stream.close()
    assert narrow.stream(**seeded | {"max_tokens": 300}).read().token_ids == running.token_ids[:300]


def test_a_silent_call_outlives_more_pings_than_grpc_allows_by_default(narrow):
    """A wait of minutes is hurried, by pinging often. By default a server hangs up at the third."""
    await_idle(narrow)
    running = narrow.stream(**ENDLESS).read(1)
    pings = [("grpc.keepalive_time_ms", 50), ("grpc.http2.max_pings_without_data", 0)]
    with grpc.insecure_channel(narrow.grpc_address, [*pings, ("grpc.use_local_subchannel_pool", 1)]) as channel:
        silent = InferenceStub(channel).Generate(api.GenerateRequest(token_ids=[2], sampling={"max_tokens": 1}))
        until = time.monotonic() + 1
        while time.monotonic() < until:  # Unread, it would be paused, and give up its place.
            running.read(len(running.token_ids) + 1)
        assert not silent.done()
        running.close()
        assert next(silent).finish_reason == "length"


def test_a_client_that_leaves_frees_the_blocks_of_all_its_choices_wherever_they_wait(narrow):
    await_idle(narrow)
    stream = narrow.stream(**ENDLESS, n=4).read(40)
    assert narrow.metric("vllm:kv_cache_usage_perc") > 0 and narrow.metric("tokenyard_requests_queued") == 2
    stream.close()
    await_idle(narrow)
    assert narrow.metric("vllm:kv_cache_usage_perc") == 0


def test_the_queue_goes_by_priority_and_sheds_the_least_urgent(narrow):
    await_idle(narrow)
    holders = [narrow.stream(**ENDLESS, priority=-9) for _ in range(2)]
    shed, late = narrow.stream(**ENDLESS, priority=3), narrow.stream(**ENDLESS, priority=2)
    early = narrow.stream(**SHORT, priority=1)
    assert shed.read().error["code"] == 429
    for holder in holders:
        holder.close()
    assert early.whole() and late.read(1).token_ids
    late.close()


@pytest.mark.slow
def test_an_urgent_request_sheds_no_choice_of_a_request_that_has_begun(narrow):
    await_idle(narrow)
    begun = narrow.stream(**ENDLESS, n=4).read(1)
    wait_for(lambda: narrow.metric("tokenyard_requests_queued") == 2, "the other choices to fill the queue")
    assert narrow.call("/v1/completions", SHORT | {"priority": -1})[0] in (200, 429)
    assert not begun.read(len(begun.token_ids) + 3000).error
    begun.close()


@pytest.mark.slow
def test_a_deadline_ends_a_request_wherever_it_is(narrow):
    await_idle(narrow)
    running = narrow.stream(**ENDLESS, timeout=3)
    assert running.read().error["code"] == 504 and running.token_ids
    holders = [narrow.stream(**ENDLESS) for _ in range(2)]
    status, reply = narrow.call("/v1/completions", SHORT | {"timeout": 0.1})
    assert (status, reply["error"]["param"]) == (504, "timeout")
    with pytest.raises(grpc.RpcError, match="DEADLINE_EXCEEDED"):
        next(narrow.grpc.Generate(ENDLESS_CALL, timeout=0.2))
    wait_for(lambda: narrow.metric("tokenyard_requests_queued") == 0, "both to leave the queue")
    for holder in holders:
        holder.close()
    assert narrow.call("/v1/completions", SHORT | {"timeout": 0})[0] == 400


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_reader_that_stops_gives_up_its_place_and_later_gets_the_same_answer(narrow, protocol):
    await_idle(narrow)
    sampling = {"max_tokens": 1_000_000, "ignore_eos": True, "seed": 1, "logprobs": 20}
    before = narrow.metric("vllm:generation_tokens_total")
    with grpc.insecure_channel(narrow.grpc_address, [("grpc.http2.bdp_probe", 0)]) as channel:
        if protocol == "http":
            stream = narrow.stream(prompt=[1], **sampling)
        else:
            call = InferenceStub(channel).Generate(api.GenerateRequest(token_ids=[1], sampling=sampling))
        wait_for(lambda: narrow.metric("tokenyard_requests_paused") == 1, "the pause")
        await_idle(narrow)
        wanted = int(narrow.metric("vllm:generation_tokens_total") - before) + 100
        plain = narrow.complete(prompt=[1], **sampling | {"max_tokens": wanted, "logprobs": None, "temperature": 1})
        if protocol == "http":
            tokens = stream.read(wanted).token_ids
            stream.close()
        else:
            tokens = itertools.chain.from_iterable(reply.token_ids for reply in call)
        assert list(itertools.islice(tokens, wanted)) == plain["choices"][0]["token_ids"]


def test_a_stop_string_ends_the_workers_work(narrow):
    first = narrow.complete(**ENDLESS, allowed_token_ids=[64], stop="aaa")
    assert first["usage"]["completion_tokens"] == 3
    assert narrow.complete(**SHORT)["usage"]["completion_tokens"] == 2


@pytest.mark.slow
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


@pytest.mark.slow
def test_sampling_defaults_come_from_the_generation_config(processes, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "generation_config.json", top_k=1)
    server = processes.serve(folder)
    greedy = server.complete(prompt="Oak")["choices"]
    assert server.complete(prompt="Oak", temperature=5, seed=1)["choices"] == greedy
    assert server.complete(prompt="Oak", temperature=5, seed=1, top_k=0)["choices"] != greedy
