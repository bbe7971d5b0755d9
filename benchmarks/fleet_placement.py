"""Prefix-cache hits with four workers: placement by cache against round-robin, on the same requests."""

import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.servers import Processes

from .tiny_model import tiny_model

_WORKERS, _CLIENTS, _REQUESTS = 4, 8, 800
_PREFIXES, _PREFIX_TOKENS, _OWN_TOKENS = 32, 512, 32
_BLOCKS = 384  # Room for twelve prefixes: the fleet can hold them all, and no worker can.
_TARGET = 2


def measure(model: Path, placement: str, prompts: list[list[int]]) -> float:
    """From cold caches. Return the share of prompt tokens that were hits."""
    with Processes() as processes, ThreadPoolExecutor(_CLIENTS) as clients:
        flags = ("--cpu-threads=1", f"--num-gpu-blocks-override={_BLOCKS}")
        workers = [processes.service("worker", model, *flags).address for _ in range(_WORKERS)]
        front = processes.router(None, *workers, flags=[f"--placement={placement}"])
        front.await_peers(_WORKERS)
        usages = list(
            clients.map(lambda ids: front.complete(prompt=ids, max_tokens=8, ignore_eos=True)["usage"], prompts)
        )
    hits = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    return hits / sum(usage["prompt_tokens"] for usage in usages)


def main() -> None:
    rng = random.Random(0)
    prefixes = [rng.choices(range(256), k=_PREFIX_TOKENS) for _ in range(_PREFIXES)]
    prompts = [rng.choice(prefixes) + rng.choices(range(256), k=_OWN_TOKENS) for _ in range(_REQUESTS)]
    with tiny_model() as model:
        ours, in_turn = (measure(model, placement, prompts) for placement in ("cache", "round-robin"))
    print(f"{_REQUESTS} requests from {_CLIENTS} clients, on {_PREFIXES} prefixes of {_PREFIX_TOKENS} tokens")
    print(f"prompt tokens from the cache: {ours:.1%} by cache, {in_turn:.1%} by round-robin")
    print(f"ratio {ours / in_turn:.2f} (target: {_TARGET} or more)")
    if ours < _TARGET * in_turn:
        raise SystemExit("MISSED")


if __name__ == "__main__":
    main()
