"""Time per token under varied JSON schemas against none, through HTTP: `python -m benchmarks.structured`.

Each answer has a schema of its own, so each is compiled anew. It is then asked again with no schema, for exactly as
many tokens. A token's time is the mean gap within the answers. Checking and compiling a schema show in the first token.
"""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import time
from typing import Any, NamedTuple

import aiohttp

from .local_server import local_server

Json = dict[str, Any]

_NAMES = ["title", "city", "year", "price", "colour", "tags", "open", "owner", "summary", "rating", "date", "code"]
_PLAIN: list[Json] = [
    {"type": "string"},
    {"type": "string", "maxLength": 40},
    {"type": "string", "format": "date"},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "integer", "minimum": 0, "maximum": 3000},
    {"type": "number", "minimum": 0, "maximum": 100},
    {"type": "boolean"},
    {"enum": ["red", "green", "blue", None]},
]
_NUMBERS = itertools.count()


def _object(rng: random.Random, depth: int = 0) -> Json:
    def value() -> Json:
        one = _object(rng, depth + 1) if depth < 2 and rng.random() < 0.2 else rng.choice(_PLAIN)
        return {"type": "array", "items": one, "minItems": 1, "maxItems": 3} if rng.random() < 0.2 else one

    properties = {name: value() for name in rng.sample(_NAMES, rng.randint(3, 7))}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


class _Timing(NamedTuple):
    token_ms: float
    first_token_ms: float
    counts: list[int]  # Of each answer's tokens.


async def _batch(session: aiohttp.ClientSession, requests: list[Json]) -> _Timing:
    async def ask(request: Json) -> list[float]:
        """When each token came."""
        messages = [{"role": "user", "content": "Describe a shop, as JSON."}]
        body = {"messages": messages, "seed": next(_NUMBERS), "temperature": 0.7} | request
        text, arrivals = "", list[float]()
        async with session.post("chat/completions", json=body | {"stream": True, "return_token_ids": True}) as response:
            if response.status != 200:
                raise SystemExit(f"a request failed: {await response.text()}")
            async for line in response.content:
                if line.startswith(b"data: {"):
                    (choice,) = json.loads(line[6:])["choices"]
                    arrivals += [1000 * (time.perf_counter() - start)] * len(choice.get("token_ids") or ())
                    text += choice["delta"].get("content") or ""
        if "response_format" in request and choice["finish_reason"] == "stop":
            json.loads(text)
        return arrivals

    start = time.perf_counter()
    answers = await asyncio.gather(*map(ask, requests))
    gap = sum(each[-1] - each[0] for each in answers) / sum(len(each) - 1 for each in answers)
    return _Timing(gap, statistics.median(each[0] for each in answers), list(map(len, answers)))


async def _round(session: aiohttp.ClientSession, rng: random.Random, streams: int, tokens: int) -> list[float]:
    formats = [{"type": "json_schema", "json_schema": {"name": "shop", "schema": _object(rng)}} for _ in range(streams)]
    guided = await _batch(session, [{"max_tokens": tokens, "response_format": each} for each in formats])
    free = await _batch(session, [{"max_tokens": count, "ignore_eos": True} for count in guided.counts])
    return [free.token_ms, guided.token_ms, guided.token_ms / free.token_ms, free.first_token_ms, guided.first_token_ms]


async def _measure(url: str, options: argparse.Namespace) -> None:
    rng = random.Random(0)
    async with aiohttp.ClientSession(f"{url}/", connector=aiohttp.TCPConnector(limit=0)) as session:
        await _round(session, rng, 4, 4)  # The first grammars also start their checkers, and index the vocabulary.
        for streams in options.streams:
            rounds = [await _round(session, rng, streams, options.tokens) for _ in range(options.rounds)]
            free, guided, ratio, free_first, guided_first = map(statistics.median, zip(*rounds, strict=True))
            print(
                f"| Time per token under JSON schemas, {streams} at once | {ratio:.2f}×: {guided:.1f} ms against "
                f"{free:.1f}, and the first in {guided_first:.0f} against {free_first:.0f} | under 1.10× "
                f"| {'met' if ratio < 1.1 else 'missed'} |"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `tokenyard serve`.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--tokens", type=int, default=96, help="the most in an answer")
    parser.add_argument("--rounds", type=int, default=5, help="each figure is their median")
    options, flags = parser.parse_known_args()
    with local_server(options.model, *flags) as server:
        print(f"{server.summary}\n")
        asyncio.run(_measure(server.url, options))


if __name__ == "__main__":
    main()
