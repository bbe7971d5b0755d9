"""`tokenyard bench`: throughput and latency as a client sees them, on random prompts."""

import asyncio
import itertools
import json
import math
import random
import time
from dataclasses import asdict, dataclass, field

import uvloop

from ....common.errors import Diagnosis, printable
from .client_settings import BenchSettings, TargetSettings
from .connections import Connection, Prompt, connect

_PERCENTILES = (50, 90, 99)
_LOWEST_ORDINARY_ID = 256  # Special tokens usually come first.
# Common words, each one token in most vocabularies.
_WORDS = (
    "the of and to in is that it was for on are as with his they at be this from have or by one had not but what all "
    "were when we there can an your which their said if do will each about how up out them then she many some so "
    "these would other into has more her two like him see time could no make than first been its who now people my"
)


@dataclass(frozen=True)
class Figures:
    model: str
    requests: int
    failed: int
    seconds: float
    prompt_tokens: int
    output_tokens: int
    output_tokens_per_second: float  # Over the whole run, prefill included.
    first_token_ms: dict[str, float]
    between_tokens_ms: dict[str, float]
    whole_request_ms: dict[str, float]


@dataclass
class _Timing:
    start: float
    arrivals: list[tuple[float, int]] = field(default_factory=list)  # Each chunk's time, and its tokens.
    usage: tuple[int, int] = (0, 0)


def bench(target: TargetSettings, settings: BenchSettings) -> None:
    figures, errors = uvloop.run(measure(target, settings))
    print(json.dumps(asdict(figures)) if settings.json else _table(figures))
    if errors:
        raise errors[0]


async def measure(target: TargetSettings, settings: BenchSettings) -> tuple[Figures, list[Diagnosis]]:
    """Send one short request to warm up, then the timed ones. Return the figures, and each failure."""
    rng = random.Random(settings.seed)
    room = asyncio.Semaphore(settings.max_concurrency)
    timings: list[_Timing] = []
    errors: list[Diagnosis] = []

    async def send(connection: Connection, prompt: Prompt, delay: float) -> None:
        await asyncio.sleep(delay)
        async with room:
            try:
                timings.append(await _time(connection, prompt, settings.random_output_len, settings))
            except Diagnosis as error:
                errors.append(error)

    async with connect(target) as connection:
        await _time(connection, _random_prompt(rng, 4, settings), 1, settings)
        prompts = [_random_prompt(rng, settings.random_input_len, settings) for _ in range(settings.num_prompts)]
        delays = itertools.accumulate((rng.expovariate(settings.request_rate) for _ in prompts[1:]), initial=0.0)
        start = time.perf_counter()
        await asyncio.gather(*(send(connection, *pair) for pair in zip(prompts, delays, strict=True)))
        seconds = time.perf_counter() - start

    output_tokens = sum(timing.usage[1] for timing in timings)
    figures = Figures(
        model=connection.model,
        requests=len(timings),
        failed=len(errors),
        seconds=seconds,
        prompt_tokens=sum(timing.usage[0] for timing in timings),
        output_tokens=output_tokens,
        output_tokens_per_second=output_tokens / seconds,
        first_token_ms=percentiles([timing.arrivals[0][0] - timing.start for timing in timings]),
        between_tokens_ms=percentiles([gap for each in timings for gap in token_gaps(each.arrivals, each.usage[1])]),
        whole_request_ms=percentiles([timing.arrivals[-1][0] - timing.start for timing in timings]),
    )
    return figures, errors


def token_gaps(arrivals: list[tuple[float, int]], tokens: int = 0) -> list[float]:
    """A chunk's tokens share the wait for it.

    A chunk without ids counts as one. If the answer had more `tokens` than that, they are spread over the later chunks.
    """
    gaps = [(end - start) / count for (start, _), (end, count) in itertools.pairwise(arrivals) for _ in range(count)]
    later = max(len(gaps), tokens - arrivals[0][1])
    return [gap * len(gaps) / later for gap in gaps]


def percentiles(seconds: list[float]) -> dict[str, float]:
    """In milliseconds, by nearest rank."""
    ranked = sorted(seconds)
    return {f"p{p}": 1000 * ranked[math.ceil(p * len(ranked) / 100) - 1] for p in _PERCENTILES if ranked}


def _random_prompt(rng: random.Random, length: int, settings: BenchSettings) -> Prompt:
    if settings.vocab_size:
        return rng.choices(range(min(_LOWEST_ORDINARY_ID, settings.vocab_size // 2), settings.vocab_size), k=length)
    return " ".join(rng.choices(_WORDS.split(), k=length))


async def _time(connection: Connection, prompt: Prompt, tokens: int, settings: BenchSettings) -> _Timing:
    sampling = {"max_tokens": tokens, "temperature": 0} | ({"ignore_eos": True} if settings.ignore_eos else {})
    timing = _Timing(time.perf_counter())
    async for chunk in connection.stream(prompt, sampling):
        if chunk.tokens:
            timing.arrivals.append((time.perf_counter(), chunk.tokens))
        timing.usage = chunk.usage or timing.usage
    if not timing.arrivals or not timing.usage[1]:
        raise Diagnosis(
            "cannot count an answer's tokens",
            where="measuring",
            because="the server streamed no token, or no usage",
            fix="use a server that honours stream_options.include_usage",
        )
    return timing


def _table(figures: Figures) -> str:
    def row(name: str, values: dict[str, float]) -> str:
        return f"{name:<18}" + "".join(f"{value:>10.1f}" for value in values.values())

    requests, seconds = figures.requests, figures.seconds
    return "\n".join(
        [
            f"{printable(figures.model)}: {requests} requests in {seconds:.2f} s, {figures.failed} failed",
            f"{figures.prompt_tokens:,} prompt tokens, {figures.output_tokens:,} output tokens",
            f"{figures.output_tokens_per_second:.1f} output tokens/s, {requests / seconds:.2f} requests/s",
            "",
            f"{'milliseconds':<18}" + "".join(f"{f'p{p}':>10}" for p in _PERCENTILES),
            row("first token", figures.first_token_ms),
            row("between tokens", figures.between_tokens_ms),
            row("whole request", figures.whole_request_ms),
        ]
    )
