"""Time per token under varied JSON schemas against none, through HTTP: `python -m benchmarks.structured`.

Each answer has a schema of its own, so each is compiled anew. It is then asked again with no schema, for exactly as
many tokens. Times are of whole batches, prompts and compiling included, and the two kinds take turns.
"""

import argparse
import asyncio
import itertools
import json
import random
import statistics
import time
from typing import Any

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


async def _batch(session: aiohttp.ClientSession, requests: list[Json]) -> tuple[float, list[int]]:
    """Its seconds, and each answer's tokens."""

    async def ask(request: Json) -> int:
        messages = [{"role": "user", "content": "Describe a shop, as JSON."}]
        body = {"messages": messages, "seed": next(_NUMBERS), "temperature": 0.7} | request
        async with session.post("/v1/chat/completions", json=body) as response:
            answer = await response.json()
        if response.status != 200:
            raise SystemExit(f"a request failed: {answer}")
        if "response_format" in request and answer["choices"][0]["finish_reason"] == "stop":
            json.loads(answer["choices"][0]["message"]["content"])
        return int(answer["usage"]["completion_tokens"])

    start = time.perf_counter()
    counts = await asyncio.gather(*map(ask, requests))
    return time.perf_counter() - start, counts


async def _round(session: aiohttp.ClientSession, rng: random.Random, streams: int, tokens: int) -> tuple[float, float]:
    """Milliseconds for each token, without schemas and with them."""
    formats = [{"type": "json_schema", "json_schema": {"name": "shop", "schema": _object(rng)}} for _ in range(streams)]
    guided, counts = await _batch(session, [{"max_tokens": tokens, "response_format": each} for each in formats])
    free, _ = await _batch(session, [{"max_tokens": count, "ignore_eos": True} for count in counts])
    return 1000 * free / sum(counts), 1000 * guided / sum(counts)


async def _measure(url: str, options: argparse.Namespace) -> None:
    rng = random.Random(0)
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
        await _round(session, rng, 1, 4)  # The first grammar also indexes the vocabulary.
        print("| Streams | No schema | With schemas | Ratio (target: under 1.10) |\n|---|---|---|---|")
        for streams in options.streams:
            rounds = [await _round(session, rng, streams, options.tokens) for _ in range(options.rounds)]
            free, guided = map(statistics.median, zip(*rounds, strict=True))
            ratio = statistics.median(own / plain for plain, own in rounds)
            print(f"| {streams} | {free:.2f} ms a token | {guided:.2f} ms a token | {ratio:.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `tokenyard serve`.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--tokens", type=int, default=96, help="the most in an answer")
    parser.add_argument("--rounds", type=int, default=7, help="each figure is their median")
    options, flags = parser.parse_known_args()
    with local_server(options.model, *flags) as server:
        print(f"{server.summary}\n")
        asyncio.run(_measure(server.url, options))


if __name__ == "__main__":
    main()
