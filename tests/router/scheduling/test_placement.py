"""Which worker gets a request: the policy, the queue, and real caches."""

import random
from dataclasses import dataclass, field

import pytest

from tests.support.servers import Processes, wait_for
from tokenyard.common.requests.block_hashes import block_key, extend_hashes, hash_salt, snapshot_name
from tokenyard.protocol.tokenizer_pb2 import OpenAnswer
from tokenyard.protocol.worker_pb2 import WorkRequest
from tokenyard.router.records.prompt import Prompt
from tokenyard.router.records.request import RequestRecord
from tokenyard.router.scheduling.answer_queue import AnswerQueue
from tokenyard.router.scheduling.placement import by_cache


@dataclass(eq=False)
class Worker:
    requests: int = 0
    last_chosen: int = 0
    block_size: int = 16
    needs_snapshots: bool = False
    cached: set = field(default_factory=set)

    def hold(self, tokens, salt=b""):
        extend_hashes(hashes := [], tokens, len(tokens) // 16, 16, salt)
        self.cached |= set(map(block_key, hashes))
        return self


def answer(prompt=(1,), **work):
    prompts = [Prompt(WorkRequest(prompt_ids=prompt, **work), OpenAnswer())]
    return RequestRecord(None, None).begin(prompts, 1, iter([work.get("id", 0)]))[0]


def test_a_worker_with_a_state_is_credited_only_up_to_its_last_snapshot():
    prompt = list(range(100))
    extend_hashes(hashes := [], prompt, 6, 16, b"")
    workers = [
        Worker(last_chosen=turn, needs_snapshots=True).hold(prompt[:held]) for turn, held in enumerate([96, 96, 64])
    ]
    for worker, blocks in zip(workers[1:], (2, 4), strict=True):
        worker.cached.add(block_key(snapshot_name(hashes[blocks - 1])))
    assert by_cache(answer(prompt), workers) is workers[2]
    assert by_cache(answer(prompt), workers[:2]) is workers[1]


def test_no_worker_beats_the_chosen_one_in_both_cache_and_load_and_none_is_swamped():
    rng, drawn_by_cache = random.Random(0), 0
    for _ in range(500):
        prompt, floor = rng.choices(range(9), k=rng.randint(1, 200)), rng.choice([0, 5, 100])
        held = {Worker(floor + rng.randrange(20), index): rng.randrange(len(prompt)) for index in range(4)}
        for worker, length in held.items():
            worker.hold(prompt[:length]).hold([9, *prompt]).hold(prompt, hash_salt("another's"))
        chosen, least = by_cache(answer(prompt), list(held)), min(worker.requests for worker in held)
        assert not any(held[other] // 16 >= held[chosen] // 16 and other.requests < chosen.requests for other in held)
        assert chosen.requests <= 1.5 * least + 8
        drawn_by_cache += chosen.requests > least
    assert drawn_by_cache > 50


def test_a_prefix_that_is_a_small_part_of_the_prompt_draws_nothing():
    workers = [Worker(last_chosen=2).hold([1] * 16), Worker(last_chosen=1)]
    assert by_cache(answer([1] * 16 + [2] * 16), workers) is workers[0]
    assert by_cache(answer([1] * 16 + [2] * 400), workers) is workers[1]


def test_the_queue_gives_the_most_urgent_then_the_oldest_of_those_that_can_be_placed():
    rng, queue, waiting = random.Random(0), AnswerQueue(), []
    for index in range(2000):
        if waiting and rng.random() < 0.45:
            leaver = waiting.pop(rng.randrange(len(waiting)))
            assert queue.discard(leaver) and not queue.discard(leaver)
        else:
            waiting.append(new := answer(id=index, priority=rng.randint(-1, 1)))
            new.fingerprint, new.generated = rng.choice("ab"), [1] * rng.randint(0, 1)
            queue.add(new)
        blocked = rng.sample(["", "a", "b"], rng.randint(0, 2))
        placeable = [each for each in waiting if each.required_fingerprint not in blocked]
        assert queue.first(blocked) is min(placeable, key=lambda each: each.prompt.work.priority, default=None)
        assert len(queue) == len(waiting)


@pytest.fixture(scope="module")
def workers(tiny):
    flags = ("--num-gpu-blocks-override=16", "--cpu-threads=1")
    with Processes() as processes:
        yield [processes.service("worker", tiny, *flags).address for _ in range(3)]


def start_router(processes, workers, *flags):
    """A fetched prefix would count as cached, wherever the request was placed."""
    front = processes.router(None, *workers, flags=["--kv-transfer=never", *flags])
    front.await_peers(len(workers))
    return front


def cached(front, prompt, **fields):
    return front.complete(prompt=prompt, max_tokens=1, **fields)["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.slow
def test_routers_follow_the_caches_that_others_filled_and_emptied(processes, workers):
    early, filler = start_router(processes, workers), start_router(processes, workers, "--placement=round-robin")
    prompts = [[token] * 161 for token in range(6)]  # A cache holds one.
    assert [cached(filler, prompt) for prompt in prompts] == [0] * 6
    assert [cached(filler, prompts[index]) for index in (4, 5, 3)] == [0] * 3
    late = start_router(processes, workers)

    def views():
        return [{address: peer["cached_blocks"] for address, peer in each.peers().items()} for each in (early, late)]

    wait_for(lambda: views()[0] == views()[1] == dict.fromkeys(workers, 15), "both routers to know the caches")
    for front in (early, late):
        assert [cached(front, prompts[index]) for index in (3, 3, 5, 5, 4, 4)] == [160] * 6


def test_a_salt_keeps_prompts_apart_and_finds_its_own(processes, workers):
    front, prompt = start_router(processes, workers), [9] * 33
    assert [cached(front, prompt, cache_salt=salt) for salt in (None, "a", "b", "c", "d", "b")] == [0] * 5 + [32]
    assert front.call("/v1/completions", {"prompt": prompt, "cache_salt": ""})[1]["error"]["param"] == "cache_salt"
