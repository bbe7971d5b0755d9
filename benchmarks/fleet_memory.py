"""Each service's memory over 20,000 requests of every kind: whole, streamed, stopped, refused and abandoned."""

import asyncio
import itertools
import random
from collections.abc import Iterator

import aiohttp
import uvloop

from .local_server import LocalServer, local_server
from .tiny_model import tiny_model

_WARM_UP, _ROUNDS, _PER_ROUND, _CLIENTS = 2000, 4, 5000, 32
_TARGET = 1.03
# The tokenizers library caches words, up to a bound. With a fixed list of them, that cache is full after the warm-up.
_WORDS = ["".join(letters) for letters in itertools.product("abcde", repeat=4)]


async def _send(session: aiohttp.ClientSession, url: str, rng: random.Random) -> None:
    text = " ".join(rng.choices(_WORDS, k=rng.randint(1, 15)))
    body = {"messages": [{"role": "user", "content": text}], "max_tokens": 8, "cache_salt": str(rng.random())}
    kind = rng.choice(["whole", "streamed", "stopped", "refused", "abandoned"])
    body |= {
        "whole": {"logprobs": True, "top_logprobs": 2, "timeout": 600},
        "streamed": {"stream": True, "priority": rng.randint(-2, 2)},
        "stopped": {"stop": "aa", "allowed_token_ids": [64], "max_tokens": 50},
        "refused": {"max_tokens": 5000},
        "abandoned": {"stream": True, "max_tokens": 500, "ignore_eos": True},
    }[kind]
    async with session.post(url + "/chat/completions", json=body) as response:
        if response.status != (400 if kind == "refused" else 200):
            raise SystemExit(f"a request got {response.status}: {await response.text()}")
        await (response.content.readline() if kind == "abandoned" else response.read())


async def _measure(server: LocalServer) -> list[dict[str, int]]:
    rng, sizes = random.Random(0), []

    async def client(turns: Iterator[int]) -> None:
        for _ in turns:
            await _send(session, server.url, rng)

    async with aiohttp.ClientSession() as session:
        for count in (_WARM_UP, *[_PER_ROUND] * _ROUNDS):
            turns = iter(range(count))
            await asyncio.gather(*(client(turns) for _ in range(_CLIENTS)))
            sizes.append(server.resident_bytes())
    return sizes


def main() -> None:
    # The KV cache takes memory as it fills, so it is small enough to be full after the warm-up.
    with tiny_model() as model, local_server(str(model), "--cpu-threads=1", "--num-gpu-blocks-override=512") as server:
        sizes = uvloop.run(_measure(server))
    print(f"resident MiB, after {_WARM_UP:,} requests to warm up and then this many")
    print(" " * 10 + "".join(f"{_PER_ROUND * index:>9,}" for index in range(len(sizes))) + "    ratio")
    ratios = {name: sizes[-1][name] / first for name, first in sizes[0].items()}
    for name, ratio in ratios.items():
        print(f"{name:<10}" + "".join(f"{each[name] / 2**20:>9.1f}" for each in sizes) + f"{ratio:>9.3f}")
    print(f"target: {_TARGET} or less")
    if max(ratios.values()) > _TARGET:
        raise SystemExit("MISSED")


if __name__ == "__main__":
    main()
