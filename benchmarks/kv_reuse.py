"""A 4,096-token prefix on SmolLM2, from the host tier, from a peer and in a drain: `python -m benchmarks.kv_reuse`.

Each is timed through HTTP against computing the same prefix in the same run, with the router's default estimate of
when to fetch. One worker has all the cores, and two have half each.
"""

import itertools
import random
import statistics
import time
from collections.abc import Sequence

from tests.support.servers import Front, Process, Processes
from tokenyard.common.host import usable_cores

from .table import HEADER, Row, at_least
from .workloads import model_folder

_PREFIX, _TURNS = 4096, 3
_ROOM_FOR_ONE = ("--max-model-len=4400", "--num-gpu-blocks-override=275")


def _prompt(seed: int) -> list[int]:
    return random.Random(seed).choices(range(1000, 40000), k=_PREFIX + 1)


def _first_token(front: Front, seed: int, cached: bool) -> float:
    start = time.perf_counter()
    usage = front.complete(prompt=_prompt(seed), max_tokens=1)["usage"]
    if (usage["prompt_tokens_details"]["cached_tokens"] > _PREFIX // 2) != cached:
        raise SystemExit(f"the prefix was {'not ' * cached}cached, so this is not what was to be timed")
    return time.perf_counter() - start


def two_workers(processes: Processes, own: Sequence[Sequence[str]], *flags: str) -> tuple[Front, list[Process]]:
    shared = "--device=cpu", f"--cpu-threads={max(usable_cores() // 2, 1)}"
    workers = [processes.service("worker", model_folder(), *shared, *each) for each in own]
    front = processes.router(None, *(each.address for each in workers), flags=flags)
    front.await_peers(2)
    return front, workers


def _from_the_tier() -> tuple[float, float]:
    with Processes() as processes:
        flags = "--device=cpu", "--skip-tokenizer-init", "--kv-offloading-size=1", *_ROOM_FOR_ONE
        front = processes.serve(model_folder(), *flags)
        computed, restored = ([_first_token(front, seed, hit) for seed in range(_TURNS)] for hit in (False, True))
    return statistics.median(restored), statistics.median(computed)


def _from_a_peer() -> tuple[float, float]:
    with Processes() as processes:
        front, _ = two_workers(processes, [(), ()], "--placement=round-robin")
        pairs = [[_first_token(front, seed, hit) for hit in (False, True)] for seed in range(_TURNS)]
    computed, fetched = map(statistics.median, zip(*pairs, strict=True))
    return fetched, computed


def _pause_of_a_drain(*flags: str) -> float:
    with Processes() as processes:
        front, workers = two_workers(processes, [(), ()], *flags)
        stream = front.stream(prompt=_prompt(0), max_tokens=200, ignore_eos=True).read(10)
        next(each for each in workers if front.peers()[each.address].get("answers")).popen.terminate()
        times = [time.perf_counter()]
        while not stream.read(len(stream.token_ids) + 1).finish_reason and not stream.error:
            times.append(time.perf_counter())
        if stream.error or not front.metric("tokenyard_requests_moved_total", cause="drain"):
            raise SystemExit(f"the answer did not move: {stream.error}")
    return max(later - earlier for earlier, later in itertools.pairwise(times))


def main() -> None:
    print(HEADER)
    for what, target, measure in (
        ("First token, from the host tier", 10, _from_the_tier),
        ("First token, from a peer", 5, _from_a_peer),
        ("The pause of a drain", 5, lambda: (_pause_of_a_drain(), _pause_of_a_drain("--kv-transfer=never"))),
    ):
        ours, computed = measure()
        baseline = f"computed: {1000 * computed:,.0f} ms"
        print(Row(what, f"{1000 * ours:,.0f} ms", baseline, "", *at_least(computed / ours, target)), flush=True)


if __name__ == "__main__":
    main()
