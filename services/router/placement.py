"""Which worker gets a request, among those that may take it."""

from collections.abc import Callable, Sequence
from typing import Protocol, TypeVar

from ..common.requests.block_hashes import block_key, extend_hashes
from .answer import Answer

# A wholly cached prompt is worth joining a worker with this many more requests, and half as many again.
_WORTH_OF_A_HIT = 8
# Less of a prompt than this, such as a template's opening, would draw every request to one worker and save little.
_LEAST_SHARE = 1 / 8


class Candidate(Protocol):
    cached: set[int]  # The keys of the blocks in its prefix cache.
    block_size: int
    last_chosen: int  # Higher for the more recent.

    @property
    def requests(self) -> int:
        """From all routers."""


C = TypeVar("C", bound=Candidate)


def by_cache(answer: Answer, workers: Sequence[C]) -> C:
    """The least loaded, after a discount for the share of the request that it has cached. Ties go in turn."""
    if len(workers) == 1:
        return workers[0]
    tokens = [*answer.prompt.work.prompt_ids, *answer.generated]
    worth = _WORTH_OF_A_HIT + min(worker.requests for worker in workers) / 2

    def cost(worker: C) -> tuple[float, int]:
        share = _cached_tokens(answer, tokens, worker) / len(tokens)
        return worker.requests - (worth * share if share >= _LEAST_SHARE else 0), worker.last_chosen

    return min(workers, key=cost)


def in_turn(answer: Answer, workers: Sequence[C]) -> C:
    return min(workers, key=lambda worker: worker.last_chosen)


POLICIES: dict[str, Callable[[Answer, Sequence[C]], C]] = {"cache": by_cache, "round-robin": in_turn}


def _cached_tokens(answer: Answer, tokens: list[int], worker: Candidate) -> int:
    """Blocks are hashed only as far as some worker has them."""
    hashes, size, blocks = answer.block_hashes, worker.block_size, 0
    work = answer.prompt.work
    while blocks < (len(tokens) - 1) // size:
        if blocks == len(hashes):
            extend_hashes(hashes, tokens, blocks + 1, size, work.cache_salt, work.image_places)
        if block_key(hashes[blocks]) not in worker.cached:
            break
        blocks += 1
    return blocks * size
