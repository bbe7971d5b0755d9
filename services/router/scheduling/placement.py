"""Chooses a worker for an answer, among those that can take it: by prefix cache and load, or round-robin."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from ...common.requests.block_hashes import block_key, extend_hashes, snapshot_name
from ..records.answer import Answer

# How much busier than the least loaded worker a worker may be, and still get a prompt that it has wholly cached. If the
# least loaded has 10 requests, the other may have up to 10 + 8 + 10 / 2. Beyond that, a popular prefix spreads.
_FULL_HIT_EXTRA_REQUESTS, _FULL_HIT_EXTRA_SHARE = 8, 1 / 2
# A smaller hit is ignored. A chat template's opening would draw every request to one worker, and save little.
_MIN_CACHED_SHARE = 1 / 8
_RESIDENT_ADAPTER_EXTRA_REQUESTS = 4  # Likewise for a worker that has the answer's adapter on its device.


class Candidate(Protocol):
    cached: set[int]  # The keys of the blocks in its prefix cache.
    resident_adapters: set[str]
    block_size: int
    last_chosen: int  # The worker that was chosen most recently has the highest.

    @property
    def needs_snapshots(self) -> bool:
        """Its model has a recurrent state, so it resumes only where it has a snapshot of that."""

    @property
    def requests(self) -> int:
        """How many it holds, from all routers."""


C = TypeVar("C", bound=Candidate)


def by_cache(answer: Answer, workers: Sequence[C]) -> C:
    """The least loaded worker, after a discount for the share of the tokens that it has cached. Ties take turns."""
    if len(workers) == 1:
        return workers[0]
    adapter = answer.prompt.work.adapter
    lightest_load = min(worker.requests for worker in workers)
    full_discount = _FULL_HIT_EXTRA_REQUESTS + _FULL_HIT_EXTRA_SHARE * lightest_load

    def cost(worker: C) -> tuple[float, int]:
        share = cached_tokens(answer, worker) / answer.length
        discount = full_discount * share if share >= _MIN_CACHED_SHARE else 0
        if adapter and adapter in worker.resident_adapters:
            discount += _RESIDENT_ADAPTER_EXTRA_REQUESTS
        return worker.requests - discount, worker.last_chosen

    return min(workers, key=cost)


def round_robin(answer: Answer, workers: Sequence[C]) -> C:
    return min(workers, key=lambda worker: worker.last_chosen)


POLICIES: dict[str, Callable[[Answer, Sequence[C]], C]] = {"cache": by_cache, "round-robin": round_robin}


def cached_tokens(answer: Answer, worker: Candidate) -> int:
    """Blocks are hashed only as far as some worker has them."""
    hashes, size, blocks = answer.block_hashes, worker.block_size, 0
    work, tokens, most = answer.prompt.work, list[int](), (answer.length - 1) // size
    while blocks < most:
        if blocks == len(hashes):
            tokens = tokens or [*work.prompt_ids, *answer.generated]
            extend_hashes(hashes, tokens, blocks + 1, size, work.cache_salt, work.image_places)
        if block_key(hashes[blocks]) not in worker.cached:
            break
        blocks += 1
    while worker.needs_snapshots and blocks and block_key(snapshot_name(hashes[blocks - 1])) not in worker.cached:
        blocks -= 1
    return blocks * size
