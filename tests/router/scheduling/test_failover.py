"""Workers and tokenizers that die, hang or leave, in the middle of answers."""

import functools
import json
import math
import signal
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from tests.faults import rig
from tests.support import rigged
from tests.support.parsed_answers import closed
from tests.support.servers import Processes, free_port, health, only_diagnosis, read_response, wait_for

# The penalties, the held-back text and characters that span tokens are all state that must be rebuilt.
REQUEST = {
    "prompt": "Oak",
    "seed": 5,
    "max_tokens": 150,
    "ignore_eos": True,
    "frequency_penalty": 0.5,
    "logprobs": 2,
    "stop": [f"{letter}never" for letter in "abcdefghijklmnopqrstuvwxyz"],
}
ENDLESS = {"prompt": [1], "max_tokens": 1_000_000, "ignore_eos": True}
# `tokenyard`, with a tokenizer that dies of decoding the token 66.
FRAGILE_TOKENIZER = """
import os
from tokenyard.cli.main import main
from tokenyard.tokenizer.detokenizing.answer_text import AnswerText

push = AnswerText.push
AnswerText.push = lambda text, tokens, *more: os._exit(70) if 66 in tokens else push(text, tokens, *more)
main()
"""


@pytest.fixture
def worker(processes, long_model):
    def start(*flags):
        flags = ("--served-model-name=tiny", "--cpu-threads=1", "--max-model-len=1001k", *flags)
        return processes.service("worker", long_model, *flags, program=rigged.PROGRAM)

    return start


@pytest.fixture
def router(processes, tiny_tokenizer):
    def start(*workers, flags=()):
        front = processes.router(tiny_tokenizer, *(each.address for each in workers), flags=flags)
        front.await_peers(len(workers))
        front.await_health(200)
        return front

    return start


@pytest.fixture(scope="module")
def plain(tiny, tiny_tokenizer):
    with Processes() as processes:
        front = processes.router(tiny_tokenizer, processes.service("worker", tiny).address)
        front.await_health(200)
        return front.stream(**REQUEST).whole()


def holder(front, services, kind="workers"):
    peers = front.peers(kind)
    (service,) = [each for each in services if each.address in peers and peers[each.address]["answers"]]
    return service


def test_an_answer_outlives_a_killed_a_drained_and_a_frozen_worker(worker, router, plain, brake):
    brake.touch()
    workers = [worker() for _ in range(4)]
    front = router(*workers, flags=["--hang-timeout=2"])
    stream = front.stream(**REQUEST)
    for number in (signal.SIGKILL, signal.SIGTERM, signal.SIGSTOP):
        stream.read(front.metric("vllm:generation_tokens_total") + 5)
        rig.send_signal(victim := holder(front, workers), number)
        if number == signal.SIGTERM:
            assert victim.wait() == 0
        wait_for(lambda victim=victim: victim.address not in front.peers(), "the loss to be seen")
    brake.unlink()
    assert stream.whole() == plain
    assert [front.metric("tokenyard_requests_moved_total", cause=cause) for cause in ("crash", "drain")] == [2, 1]
    rig.send_signal(victim, signal.SIGCONT)
    front.process.expect(f"(?s){victim.address}: it has made no progress for 2 s.*{victim.address} works now")


@pytest.mark.slow
def test_an_answer_outlives_a_frozen_a_drained_and_a_killed_tokenizer(processes, worker, long_model, plain, brake):
    tokenizers, own = [processes.service("tokenizer", long_model) for _ in range(2)], worker()
    flags = [f"--tokenizer-address={tokenizers[1].address}", "--hang-timeout=2"]
    front = processes.router(tokenizers[0].address, own.address, flags=flags)
    front.await_peers(1)
    for number in (signal.SIGSTOP, signal.SIGTERM):
        front.await_peers(2, "tokenizers")
        brake.touch()
        stream = front.stream(**REQUEST).read(5)
        (victim := holder(front, tokenizers, "tokenizers")).popen.send_signal(number)
        brake.unlink()
        later = front.stream(**REQUEST)
        assert stream.whole() == later.whole() == plain
        victim.popen.send_signal(signal.SIGCONT)
    assert victim.wait() == 0

    brake.touch()
    stream = front.stream(**REQUEST).read(5)
    (last := holder(front, tokenizers, "tokenizers")).popen.kill()
    brake.unlink()
    front.await_health(503)
    unencoded = front.send("/v1/completions", {"prompt": "Oak"})
    last.again()
    assert stream.whole() == plain and read_response(unencoded)[0] == 200


@pytest.mark.slow
def test_a_tool_call_a_structured_output_and_n_choices_outlive_a_killed_worker(worker, router, brake):
    victim = worker()
    front, schema = router(victim), closed(text={"type": "string", "pattern": "^[a-z]{150}$"}, n={"enum": [1, 2]})
    call = {"name": "note", "parameters": schema}
    bodies = [
        {"tools": [{"type": "function", "function": call}], "tool_choice": "required", "parallel_tool_calls": False},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "note", "schema": schema}}},
        {"n": 3, "max_tokens": 150, "ignore_eos": True},
    ]

    def start(body):
        usual = {"messages": [{"role": "user", "content": "Go"}], "seed": 5, "stream": True, "return_token_ids": True}
        response = front.send("/v1/chat/completions", usual | body).getresponse()
        assert response.status == 200, response.read()
        return (
            choice for line in response if line.startswith(b"data: {") for choice in json.loads(line[6:])["choices"]
        )

    def read(choices, joined, tokens=math.inf):
        """By index: token ids, content or arguments, calls begun, and the reason."""
        for choice in choices:
            ids, text, begun, _ = joined.get(choice["index"], ([], "", 0, None))
            calls = choice["delta"].get("tool_calls", [])
            text += choice["delta"].get("content", "") + "".join(each["function"]["arguments"] for each in calls)
            begun += sum("id" in each for each in calls)
            joined[choice["index"]] = ids + choice["token_ids"], text, begun, choice["finish_reason"]
            if min(len(each[0]) for each in joined.values()) >= tokens:
                break
        return joined

    expected = [read(start(body), {}) for body in bodies]
    assert [each[0][2:] for each in expected] == [(1, "tool_calls"), (0, "stop"), (0, "length")]
    assert all(len(json.loads(each[0][1])["text"]) == 150 for each in expected[:2]) and len(expected[2]) == 3
    brake.touch()
    streams = [start(body) for body in bodies]
    begun = [read(stream, {}, 45) for stream in streams]
    victim.popen.kill()
    assert begun[0][0][1]  # It died within the call's arguments.
    brake.unlink()
    victim.wait()
    victim.again()
    assert list(map(read, streams, begun)) == expected
    assert front.metric("tokenyard_requests_moved_total", cause="crash") == 5


@pytest.mark.slow
def test_services_start_in_any_order_and_requests_wait_for_a_worker(processes, worker, tiny_tokenizer, plain, brake):
    brake.touch()
    port = free_port()
    front = processes.router(tiny_tokenizer, f"127.0.0.1:{port}")
    assert front.call("/health")[0] == front.call("/v1/completions", REQUEST)[0] == 503
    assert front.call("/health/live")[0] == 200
    assert (health(front.grpc_address), health(front.grpc_address, "liveness")) == (False, True)
    first = worker(f"--port={port}")
    front.await_health(200)
    started = front.stream(**REQUEST).read(5)
    first.popen.kill()
    front.await_health(503)
    unstarted = front.stream(**REQUEST)
    brake.unlink()
    first.again()
    assert started.whole() == unstarted.whole() == plain
    assert front.metric("tokenyard_requests_moved_total", cause="crash") == 1


@pytest.mark.slow
def test_only_the_same_fingerprint_continues_an_answer_and_the_wait_has_a_limit(worker, router):
    workers = [worker(), worker("--dtype=float32")]
    front = router(*workers, flags=["--failover-timeout=2"])
    stream = front.stream(**ENDLESS).read(5)
    holder(front, workers).popen.kill()
    wait_for(lambda: front.metric("tokenyard_requests_moved_total", cause="crash"), "the answer to wait")
    assert front.complete(prompt="a", max_tokens=1)
    assert (
        "no worker with the same weights and kernels took over this answer within 2 s" in stream.read().error["message"]
    )
    for each in workers:
        each.popen.kill()
    assert front.call("/v1/completions", REQUEST)[0] == front.call("/v1/models")[0] == 503


@pytest.mark.slow
def test_drains_do_not_count_and_a_worker_with_no_successor_finishes_what_it_can(worker, router, plain, brake):
    brake.touch()
    workers = [worker() for _ in range(5)]
    front = router(*workers)
    endless = front.stream(**ENDLESS).read(1)
    for _ in range(4):
        (leaving := holder(front, workers)).popen.terminate()
        assert leaving.wait() == 0
    assert not endless.read(front.metric("vllm:generation_tokens_total") + 5).error
    last, stream = holder(front, workers), front.stream(**REQUEST).read(1)
    endless.close()
    last.popen.terminate()
    wait_for(lambda: not health(last.address), "it to turn unready")
    assert health(last.address, "liveness")
    brake.unlink()
    assert stream.whole() == plain and last.wait() == 0
    assert "Cannot use the worker" not in front.process.output.partition("is leaving")[2]


@pytest.mark.slow
def test_a_request_that_crashes_workers_fails_alone_the_third_time(worker, router, plain, brake):
    brake.touch()
    victim = worker()
    front, other = router(victim), router(victim)
    bystanders = [each.stream(**REQUEST).read(1) for each in (front, other)]
    poison = front.send("/v1/completions", {"prompt": rigged.CRASH})
    for _ in range(3):
        assert victim.wait() == 1 and "it exited with status 70" in victim.output
        victim = victim.again()
    brake.unlink()
    response = poison.getresponse()
    assert (response.status, response.headers["X-Should-Retry"]) == (500, "false") and b"alone" in response.read()
    assert [stream.whole() for stream in bystanders] == [plain, plain] and victim.popen.poll() is None


@pytest.mark.slow
def test_an_innocent_answer_survives_any_number_of_crashes(worker, router, plain):
    victim = worker()
    front = router(victim)
    stream = front.stream(**REQUEST | {"max_tokens": 1_000_000})
    for _ in range(4):
        stream.read(front.metric("vllm:generation_tokens_total") + 20)
        victim.popen.kill()
        front.await_health(503)
        victim = victim.again()
    assert stream.read(front.metric("vllm:generation_tokens_total") + 150).token_ids[:150] == plain[1]
    assert not stream.error


@pytest.mark.slow
def test_a_prompt_that_hangs_tokenizers_ends_them_and_fails_the_third_time(processes, worker, long_model):
    start = functools.partial(processes.service, "tokenizer", long_model, program=rigged.PROGRAM)
    with ThreadPoolExecutor() as pool:
        tokenizers = list(pool.map(start, ["--hang-timeout=1"] * 3))
    first, *others = [each.address for each in tokenizers]
    front = processes.router(first, worker().address, flags=["--tokenizer-address", *others])
    front.await_peers(3, "tokenizers")
    front.await_health(200)
    assert front.call("/v1/completions", {"prompt": rigged.BUG_TEXT})[0] == 500  # An exception ends only its request.
    said = wait_for(lambda: [each.output for each in tokenizers if "ValueError" in each.output], "the log line")
    assert len(said) == 1 and rigged.BUG_TEXT not in said[0]
    status, reply = front.call("/v1/completions", {"prompt": rigged.HANG_TEXT})
    assert status == 500 and "three tokenizers crashed or hung" in reply["error"]["message"]
    assert all("in rigged_encode" in only_diagnosis(each) for each in tokenizers)


@pytest.mark.slow
def test_an_answer_that_crashes_tokenizers_fails_the_third_time(processes, worker, long_model):
    program = (sys.executable, "-c", FRAGILE_TOKENIZER)
    with ThreadPoolExecutor() as pool:
        tokenizers = list(pool.map(lambda _: processes.service("tokenizer", long_model, program=program), range(4)))
    first, *others = [each.address for each in tokenizers]
    front = processes.router(first, worker().address, flags=["--tokenizer-address", *others])
    front.await_peers(4, "tokenizers")
    front.await_health(200)
    status, reply = front.call("/v1/completions", {"prompt": [1], "allowed_token_ids": [66]})
    assert status == 500 and "three times on this answer" in reply["error"]["message"]
    wait_for(lambda: sum(each.popen.poll() is not None for each in tokenizers) == 3, "three tokenizers to end")
    assert front.complete(prompt=[1], allowed_token_ids=[65], max_tokens=2)["choices"][0]["text"] == "bb"


@pytest.mark.slow
def test_a_busy_worker_is_healthy_and_a_hung_one_is_not(worker, router):
    own = worker("--hang-timeout=1.5")
    front = router(own, flags=["--hang-timeout=2"])
    with ThreadPoolExecutor() as pool:
        busy = pool.submit(front.complete, prompt=rigged.LONG_STEP, max_tokens=1)
        wait_for(lambda: front.peers()[own.address]["answers"], "the request to be placed")
        load = front.peers()[own.address]["load"]
        assert load["running"] + load["waiting"] == 1
        while not busy.done():
            assert health(own.address) and health(own.address, "liveness")
            wait([busy], 0.1)
    assert busy.result() and not front.metric("tokenyard_requests_moved_total")
    hung = front.stream(prompt=rigged.HANG)  # Dropped, it would be cancelled.
    wait_for(lambda: not health(own.address, "liveness"), "the hang to be seen")
    assert not health(own.address)
    assert "the worker hangs" in (said := only_diagnosis(own)) and "in rigged_step" in said
    front.await_health(503)
    hung.close()


@pytest.mark.slow
def test_a_router_turns_unready_finishes_its_streams_and_tells_those_that_take_too_long(worker, router, plain, brake):
    brake.touch()
    own = worker()
    front, hasty = (router(own, flags=[f"--shutdown-timeout={seconds}"]) for seconds in (600, 0.5))
    stream, endless = front.stream(**REQUEST).read(1), hasty.stream(**ENDLESS)
    front.process.popen.terminate()
    front.await_health(503)
    assert front.call("/v1/completions", REQUEST)[0] == 503 and front.call("/health/live")[0] == 200
    assert not health(front.grpc_address)
    brake.unlink()
    assert stream.whole() == plain and front.process.wait() == 0
    hasty.process.popen.terminate()
    assert "shutting down" in endless.read().error["message"] and hasty.process.wait() == 0
