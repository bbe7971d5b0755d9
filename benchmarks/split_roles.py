"""A prefill and a decode worker against two plain ones, on SmolLM2: `python -m benchmarks.split_roles`.

Each worker has half of the cores. 16 streams run throughout, while prompts of 1,024 tokens arrive at a pace that would
keep one worker busy for three quarters of the time.
"""

import argparse
import itertools
import random
import statistics
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.support.servers import Front, Processes

from .kv_reuse import two_workers
from .table import HEADER, Row, at_most

_STREAMS, _ANSWER_TOKENS, _PROMPT_TOKENS, _BUSY = 16, 256, 1024, 0.75


class _Result(NamedTuple):
    pause: float  # The 99th percentile of the time between a stream's tokens.
    rate: float  # Of all streams together.
    first_token: float  # The median, of the long prompts.


def _ask(front: Front, seed: int) -> float:
    start, prompt = time.perf_counter(), random.Random(seed).choices(range(1000, 40000), k=_PROMPT_TOKENS)
    stream = front.stream(prompt=prompt, max_tokens=16, ignore_eos=True).read(1)
    seconds = time.perf_counter() - start
    stream.whole()
    return seconds


def _pauses(front: Front, number: int, done: threading.Event) -> list[float]:
    pauses = list[float]()
    while not done.is_set():
        stream, times = front.stream(prompt=[1000 + number], max_tokens=_ANSWER_TOKENS, ignore_eos=True), []
        while not (stream.read(len(stream.token_ids) + 1).finish_reason or stream.error or done.is_set()):
            times.append(time.perf_counter())
        stream.close()
        pauses += (later - earlier for earlier, later in itertools.pairwise(times))
    return pauses


def _measure(roles: Sequence[str], prompts: int, interval: float = 0) -> tuple[_Result, float]:
    """With no interval, it takes one from a prompt's time on an idle worker, and returns that too."""
    with Processes() as processes, ThreadPoolExecutor(_STREAMS + prompts) as pool:
        (front, _), done = two_workers(processes, [[f"--role={role}"] for role in roles]), threading.Event()
        alone = min(_ask(front, prompts + number) for number in range(2))
        interval, start, asked = interval or alone / _BUSY, time.perf_counter(), []
        streams = [pool.submit(_pauses, front, number, done) for number in range(_STREAMS)]
        try:
            for seed in range(prompts):
                time.sleep(interval)
                asked.append(pool.submit(_ask, front, seed))
            first_token = statistics.median(each.result() for each in asked)
        finally:
            done.set()
        seconds, pauses = time.perf_counter() - start, [pause for each in streams for pause in each.result()]
    return _Result(statistics.quantiles(pauses, n=100)[-1], len(pauses) / seconds, first_token), interval


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=16)
    prompts = parser.parse_args().prompts
    plain, interval = _measure(("both", "both"), prompts)
    split, _ = _measure(("prefill", "decode"), prompts, interval)
    print(HEADER)
    ours, baseline = (f"{1000 * each.pause:,.0f} ms" for each in (split, plain))
    print(Row("99th-percentile pause", ours, baseline, "", *at_most(split.pause / plain.pause, 0.5)))
    print(Row("The streams together", *(f"{each.rate:.0f} tokens/s" for each in (split, plain))))
    print(Row("A long prompt's first token", *(f"{each.first_token:.1f} s" for each in (split, plain))))


if __name__ == "__main__":
    main()
