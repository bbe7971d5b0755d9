"""Offer ten times what a server can do. Time its refusals, and compare its throughput with that of a full load."""

import argparse
import asyncio
import os
import random
import re
import time

import aiohttp
import uvloop

from tokenyard.cli.commands.clients.bench import percentiles

from .local_server import local_server

_SEQUENCES, _QUEUE, _PROMPT_TOKENS, _ANSWER_TOKENS = 16, 16, 16, 32
_FULL_LOAD = _SEQUENCES + _QUEUE  # Clients: enough to keep every slot busy, and too few to be refused.
_FACTOR, _ROUNDS, _SECONDS_TO_SETTLE = 10, 3, 2
_TARGET_MS, _TARGET_RATIO = 50, 0.95  # Two runs of the same load differ by a few percent.


class _Load:
    def __init__(self, session: aiohttp.ClientSession, url: str, seconds: float) -> None:
        self.refusals: list[float] = []
        self.offered = 0
        self._session, self._url, self._seconds, self._rng = session, url, seconds, random.Random(0)

    async def full(self) -> float:
        async def client() -> None:
            while True:
                await self._send()

        return await self._throughput([asyncio.create_task(client()) for _ in range(_FULL_LOAD)])

    async def flood(self, rate: float) -> float:
        async def arrivals() -> None:
            async with asyncio.TaskGroup() as requests:
                due = time.perf_counter()
                while True:
                    due += self._rng.expovariate(rate)
                    await asyncio.sleep(due - time.perf_counter())
                    self.offered += 1
                    requests.create_task(self._send(self.refusals))

        return await self._throughput([asyncio.create_task(arrivals())])

    async def _send(self, refusals: list[float] | None = None) -> None:
        length = _ANSWER_TOKENS + self._rng.randint(-16, 16)  # Or requests would start and end in waves.
        body = {"prompt": self._rng.choices(range(300, 9000), k=_PROMPT_TOKENS), "max_tokens": length}
        start = time.perf_counter()
        async with self._session.post(self._url + "/completions", json=body | {"ignore_eos": True}) as response:
            await response.read()
        if response.status != 429:
            response.raise_for_status()
        elif refusals is not None:
            refusals.append(time.perf_counter() - start)

    async def _throughput(self, senders: list[asyncio.Task[None]]) -> float:
        """Tokens a second, of prompts and answers."""
        await asyncio.sleep(_SECONDS_TO_SETTLE)
        before, start = await self._tokens(), time.perf_counter()
        await asyncio.sleep(self._seconds)
        rate = (await self._tokens() - before) / (time.perf_counter() - start)
        for sender in senders:
            if not sender.cancel():
                sender.result()
        await asyncio.wait(senders)
        return rate

    async def _tokens(self) -> float:
        async with self._session.get(self._url.removesuffix("/v1") + "/metrics") as response:
            text = await response.text()
        return sum(map(float, re.findall(r"(?m)^vllm:(?:prompt|generation)_tokens_total\S* (\S+)$", text)))


async def _measure(url: str, seconds: float) -> bool:
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        load, full, flooded = _Load(session, url, seconds), 0.0, 0.0
        for _ in range(_ROUNDS):  # In turns, so that a machine's drift touches both.
            full += (capacity := await load.full()) / _ROUNDS
            flooded += await load.flood(_FACTOR * capacity / (_PROMPT_TOKENS + _ANSWER_TOKENS)) / _ROUNDS
    capacity, offered = (
        full / (_PROMPT_TOKENS + _ANSWER_TOKENS),
        load.offered / _ROUNDS / (seconds + _SECONDS_TO_SETTLE),
    )
    times = percentiles(load.refusals) | {"max": 1000 * max(load.refusals)}
    print(f"capacity {capacity:.1f} requests/s; offered {offered:.1f}, or {offered / capacity:.1f} times that")
    print(f"tokens/s, of prompts and answers: {full:.0f} at full load, {flooded:.0f} overloaded")
    print(f"ratio {flooded / full:.2f} (target: {_TARGET_RATIO} or more)")
    print(f"{len(load.refusals):,} refusals, in ms: " + ", ".join(f"{name} {ms:.1f}" for name, ms in times.items()))
    print(f"target: p99 under {_TARGET_MS}")
    return flooded >= _TARGET_RATIO * full and times["p99"] < _TARGET_MS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--seconds", type=float, default=8, help="the length of each of the six timed windows")
    arguments = parser.parse_args()
    # One core is left for the router and for this client, whose own work of flooding would count against the server.
    threads = max(1, len(os.sched_getaffinity(0)) - 1)
    flags = (f"--max-num-seqs={_SEQUENCES}", f"--max-queued-requests={_QUEUE}", f"--cpu-threads={threads}")
    with local_server(arguments.model, *flags) as server:
        if not uvloop.run(_measure(server.url, arguments.seconds)):
            raise SystemExit("MISSED")


if __name__ == "__main__":
    main()
