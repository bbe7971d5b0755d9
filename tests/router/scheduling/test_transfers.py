"""Prefixes that move between real workers: for a new request, in a drain, and from prefill to decode."""

import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.router.test_security import mutual, pki  # noqa: F401
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import random_tokens
from tests.support.servers import Processes, wait_for
from tests.worker.cache.test_host_tier import KINDS

FETCHED, FAILED = "tokenyard_kv_fetched_bytes_total", "tokenyard_kv_fetches_failed_total"
IN_TURN = ("--kv-transfer=always", "--placement=round-robin")
SAMPLING = {"temperature": 0.8, "seed": 3, "logprobs": 2, "ignore_eos": True}
# `tokenyard`, with parcels of one block, and with FAULT run before each that is sent or pulled.
RIGGED = """
import itertools, os, time
from tokenyard.cli.main import main
from tokenyard.worker.serving import service
from tokenyard.worker.transfer.parcels import BlockTransport

service.PARCEL_BYTES, send, pull, counter = 1, BlockTransport.send, BlockTransport.pull, itertools.count()

def rigged_send(*arguments):
    for block in send(*arguments):
        number = next(counter)
        FAULT
        yield block

async def rigged_pull(*arguments):
    number = next(counter)
    await pull(*arguments)
    FAULT

BlockTransport.METHOD = rigged_METHOD
main()
"""
DIES = "number == 6 and os._exit(9)"


def rigged(method, fault):
    return {"program": (sys.executable, "-c", RIGGED.replace("METHOD", method).replace("FAULT", fault))}


def start(processes, model, *own_flags, flags=(), shared=(), rigs=({}, {})):
    """A worker for each of `own_flags`, and their router."""
    with ThreadPoolExecutor() as pool:
        workers = list(
            pool.map(
                lambda own, rig: processes.service("worker", model, "--cpu-threads=1", *own, *shared, **rig),
                own_flags,
                rigs,
            )
        )
    front = processes.router(None, *(each.address for each in workers), flags=[*flags, *shared])
    return front, workers


def ask(front, prompt, max_tokens=20, **more):
    """The choices, and how much of the prompt was cached."""
    reply = front.complete(prompt=prompt, max_tokens=max_tokens, **SAMPLING | more)
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module")
def plain(tiny):
    with Processes() as processes:
        yield processes.serve(tiny, "--skip-tokenizer-init", "--cpu-threads=1", "--no-enable-prefix-caching")


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("plain", ()),
        ("windows", ()),
        pytest.param("state", ("-tp=2",), marks=pytest.mark.slow),
        pytest.param("latent", ("-pp=2",), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_fetched_prefix_gives_the_same_bits_also_from_a_host_tier(processes, tmp_path, kind, layout):
    folder, prompt = write_checkpoint(tmp_path, KINDS[kind][0], **KINDS[kind][1]), random_tokens(300)
    own = (
        *layout,
        "--max-model-len=400",
        f"--num-gpu-blocks-override={300 if kind == 'state' else 64}",
        "--swap-space=0.02",
    )
    front, _ = start(processes, folder, own, own, flags=IN_TURN)
    front.await_peers(2)
    (expected, none), (answer, cached) = ask(front, prompt), ask(front, prompt)
    assert (answer, none, cached) == (expected, 0, 288)
    assert ask(front, prompt, cache_salt="other") == (expected, 0)
    for seed in range(1, 11):  # Both workers evict all that they have.
        ask(front, random_tokens(390, seed), 1)
    before = front.metric(FETCHED)
    assert ask(front, prompt, cache_salt="other") == (expected, 288) and front.metric(FETCHED) > before
    assert not front.metric("tokenyard_kv_restored_bytes_total")
    assert ask(front, prompt, cache_salt="other") == (expected, 288) and not front.metric(FAILED)
    assert front.metric("tokenyard_kv_restored_bytes_total") and front.metric("tokenyard_worker_host_tier_usage_ratio")


@pytest.mark.slow
def test_every_rank_fetches_under_the_services_key_and_tls(processes, tiny, pki):  # noqa: F811
    shared, headers = (*mutual(pki), "--api-key=secret"), {"Authorization": "Bearer secret"}
    front, _ = start(processes, tiny, ["-pp=2"], ["-pp=2"], flags=IN_TURN, shared=shared)
    wait_for(lambda: front.metric("tokenyard_workers") == 2 if front.call("/health")[0] == 200 else 0, "both workers")
    body = {"prompt": random_tokens(100), **SAMPLING}
    first, second = (front.call("/v1/completions", body, headers)[1] for _ in range(2))
    assert first["choices"] == second["choices"] and second["usage"]["prompt_tokens_details"]["cached_tokens"] == 96


@pytest.mark.parametrize(("prefill_rate", "cached"), [(100_000, 0), (100, 96)], ids=["computing", "fetching"])
def test_by_default_the_quicker_way_is_taken(processes, tiny, prefill_rate, cached):
    """The rate is given, because a busy machine would move a measured one to either side."""
    code = "from tokenyard.worker.engine.engine import Engine; from tokenyard.cli.main import main\n"
    code += f"own = Engine.prefill_rate.fget; Engine.prefill_rate = property(lambda e: own(e) and {prefill_rate})\n"
    rigs = [{"program": (sys.executable, "-c", code + "main()")}] * 2
    front, _ = start(processes, tiny, (), (), flags=["--placement=round-robin"], rigs=rigs)
    front.await_peers(2)
    assert [ask(front, random_tokens(100))[1] for _ in range(2)] == [0, cached] and not front.metric(FAILED)


@pytest.mark.parametrize(
    ("flags", "other"),
    [(["--kv-transfer=never"], ()), ((), ["--kv-cache-dtype=fp8"])],
    ids=["it is turned off", "the blocks differ"],
)
def test_nothing_is_fetched_when(processes, tiny, flags, other):
    front, _ = start(processes, tiny, (), other, flags=[*IN_TURN, *flags])
    front.await_peers(2)
    assert [ask(front, random_tokens(100))[1] for _ in range(2)] == [0, 0] and not front.metric(FAILED)


@pytest.mark.parametrize(
    ("method", "fault", "flags"),
    [
        ("send", "block.data = block.data[:-1] + bytes([block.data[-1] ^ (number == 6)])", IN_TURN),
        ("send", DIES, IN_TURN),
        ("pull", DIES, IN_TURN),
        ("send", DIES, ()),
        ("pull", DIES, ()),
    ],
    ids=["a bit flips", "the lender dies", "the borrower dies", "prefill dies", "decode dies"],
)
def test_a_fault_in_mid_transfer_changes_no_bit(processes, tiny, plain, method, fault, flags):
    roles = ((), ()) if flags else (["--role=prefill"], ["--role=decode"])
    rigs = [rigged(method, fault)] * 2
    if not flags:  # The one that is left must not die as well.
        rigs = [
            rigged("send", fault if method == "send" else "pass"),
            rigged("pull", fault if method == "pull" else "pass"),
        ]
    (front, workers), prompt = start(processes, tiny, *roles, flags=flags, rigs=rigs), random_tokens(600)
    front.await_peers(2)
    assert [ask(front, prompt, 200)[0] for _ in range(2)] == [ask(plain, prompt, 200)[0]] * 2
    front.await_peers(1 if fault == DIES else 2)
    if method == "send" and flags:
        wait_for(lambda: any("so it is computed here" in each.output for each in workers), "the warning")
        assert front.metric(FAILED) and (fault == DIES or any("failed its check" in each.output for each in workers))


def test_a_draining_worker_stays_until_its_blocks_have_followed_its_answers(processes, tiny, plain):
    rigs = [rigged("send", "time.sleep(0.1)")] * 2
    slowed = "import time; from tokenyard.worker.engine.engine import Engine as E; s = E.step\n"
    slowed += "E.step = lambda *a, **k: time.sleep(0.002) or s(*a, **k)\n"
    rigs = [{"program": (*rig["program"][:2], slowed + rig["program"][2])} for rig in rigs]
    front, workers = start(processes, tiny, (), (), flags=IN_TURN, rigs=rigs)
    front.await_peers(2)
    body = {"prompt": random_tokens(500), "max_tokens": 500, **SAMPLING}
    stream = front.stream(**body).read(5)
    (busy,) = (each for each in workers if front.peers()[each.address].get("answers"))
    busy.popen.send_signal(signal.SIGTERM)
    assert stream.whole() == plain.stream(**body).whole() and busy.wait() == 0
    block_bytes = front.metric(FETCHED) / 31
    assert block_bytes >= 2 * 2 * 2 * 10 * 16 * 2 and not front.metric(FAILED)


def test_long_prompts_go_to_prefill_and_either_role_does_both_when_alone(processes, tiny, plain):
    front, (prefill, decode) = start(
        processes, tiny, ["--role=prefill", "--max-num-batched-tokens=64"], ["--role=decode"]
    )
    front.await_peers(2)

    def check(length, **more):
        prompt = random_tokens(length, length)
        assert ask(front, prompt, 100, **more)[0] == ask(plain, prompt, 100, **more)[0]
        return front.metric("tokenyard_requests_moved_total", cause="prefill")

    assert check(255) == 0 and not front.peers()[prefill.address].get("cached_blocks")
    assert check(900) == 1 and check(800, n=2, prompt_logprobs=1) >= 2
    peers = front.peers()
    assert peers[decode.address]["cached_blocks"] > (255 + 900 + 800) // 16 and front.metric(FETCHED)
    assert [peers[each.address]["role"] for each in (prefill, decode)] == ["prefill", "decode"]
    moved = front.metric("tokenyard_requests_moved_total", cause="prefill")
    assert check(900) == moved  # The decode worker has it now.
    for gone, length in (prefill, 700), (decode, 600):
        gone.popen.terminate()
        gone.wait()
        assert check(length) == moved
        gone.again()
        front.await_peers(2)


def test_blocks_follow_while_the_prompt_is_still_being_computed(processes, tiny):
    stalls = (
        "from tokenyard.worker.engine.engine import Engine as E; from tokenyard.cli.main import main; import time\n"
    )
    stalls += "s = E.step; E.step = lambda *a, **k: time.sleep(0.05) or s(*a, **k); main()"
    roles = ["--role=prefill", "--max-num-batched-tokens=4"], ["--role=decode"]
    front, (_, decode) = start(processes, tiny, *roles, rigs=({"program": (sys.executable, "-c", stalls)}, {}))
    front.await_peers(2)
    stream = front.stream(prompt=random_tokens(1000), max_tokens=5)
    wait_for(lambda: front.peers()[decode.address].get("cached_blocks", 0) >= 2, "the first blocks")
    assert not front.metric("vllm:generation_tokens_total")
    stream.close()
