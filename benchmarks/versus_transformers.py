"""`tokenyard serve` against `transformers serve`: the time to a first answer, a long prompt's first token, and memory.

They take turns, one at a time, with the model in the hub's cache and the hub out of reach. The same client times both.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
import uvloop

from tests.support.servers import free_port
from tokenyard.cli.commands.clients.bench import measure
from tokenyard.cli.commands.clients.client_settings import BenchSettings, TargetSettings
from tokenyard.common.units import format_bytes

from .table import Row, at_least, at_most
from .workloads import FIRST_TOKEN, MODEL

_THEIRS = ("transformers", "serve", MODEL, "--continuous-batching", "--dtype=float32", "--device=cpu")
# Left alone, it fills most of the machine's memory with its cache, and takes half a minute over that.
_SMALL_CACHE = ("--cb-block-size=256", "--cb-num-blocks=16", "--cb-max-batch-tokens=512")
_SECONDS_TO_START, _SECONDS_BETWEEN_TRIES = 120, 0.02


class _Life(NamedTuple):
    first_answer: float
    memory: float  # After that answer. A page that several processes share is divided among them.
    first_token: float


def rows(turns: int, serve_flags: Sequence[str]) -> Iterator[Row]:
    commands = (
        [sys.executable, "-m", "tokenyard", "serve", MODEL, "--grpc-port=0", *serve_flags],
        [str(Path(sys.executable).with_name(_THEIRS[0])), *_THEIRS[1:], *_SMALL_CACHE],
    )
    lives = [[_live(command) for command in commands] for _ in range(turns)]
    ours, theirs = (_Life(*map(statistics.median, zip(*own, strict=True))) for own in zip(*lives, strict=True))
    for what, field, show in (
        ("First token, 1,024 words in", "first_token", "{:.2f} s".format),
        ("Start to first answer", "first_answer", "{:.1f} s".format),
        ("Memory, all processes", "memory", lambda size: format_bytes(int(size))),
    ):
        own, other = getattr(ours, field), getattr(theirs, field)
        verdict = at_least(other / own, 1) if field == "first_token" else at_most(own / other, 0.5)
        yield Row(what, show(own), f"`transformers serve`: {show(other)}", "", *verdict)


def _live(command: list[str]) -> _Life:
    port = free_port()
    url, start = f"http://127.0.0.1:{port}/v1", time.perf_counter()
    command, env = [*command, "--host=127.0.0.1", f"--port={port}"], os.environ | {"HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(command, stdout=log, stderr=log, env=env) as process:
        try:
            while not _answers(url):
                if process.poll() is not None or time.perf_counter() > start + _SECONDS_TO_START:
                    log.seek(0)
                    raise SystemExit(f"{' '.join(command)} gave no answer:\n{log.read()}")
                time.sleep(_SECONDS_BETWEEN_TRIES)
            first_answer, root = time.perf_counter() - start, psutil.Process(process.pid)
            memory = sum(each.memory_full_info().pss for each in (root, *root.children(recursive=True)))
            return _Life(first_answer, memory, min(_first_token(url) for _ in range(2)))  # One may be a warm-up.
        finally:
            process.terminate()


def _answers(url: str) -> bool:
    body = {"model": MODEL, "messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 8, "temperature": 0}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(f"{url}/chat/completions", json.dumps(body).encode(), headers)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
            request, timeout=_SECONDS_TO_START
        ) as got:
            return bool(json.load(got)["choices"][0]["message"]["content"])
    except OSError:
        return False


def _first_token(url: str) -> float:
    """Of a text, since `transformers serve` takes no token ids. Each of its words is one token."""
    length = FIRST_TOKEN.prompt_tokens
    settings = BenchSettings(num_prompts=1, random_input_len=length, random_output_len=1, ignore_eos=False)
    figures, errors = uvloop.run(measure(TargetSettings(url, model_name=MODEL), settings))
    if errors or figures.prompt_tokens < length:
        raise SystemExit(f"the server did not do the work: {errors or figures}")
    return figures.first_token_ms["p50"] / 1000
