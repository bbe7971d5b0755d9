"""Tokenyard through HTTP and all three services, against llama.cpp's engine alone and against its own.

The contenders take turns, so that a slow spell of the machine hits them all.
"""

import contextlib
import functools
import json
import random
import statistics
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import uvloop

from tokenyard.cli.commands.clients.bench import measure
from tokenyard.cli.commands.clients.client_settings import BenchSettings, TargetSettings
from tokenyard.common.host import usable_cores
from tokenyard.common.lifecycle.reporter import Reporter
from tokenyard.common.settings.worker import WorkerSettings
from tokenyard.protocol.common_pb2 import Sampling
from tokenyard.worker.engine.sequence import Sequence as EngineSequence
from tokenyard.worker.startup.build_engine import load_model

from .limits import Limits
from .llama_cpp_peer import TYPES, Peer, write_gguf
from .local_server import LocalServer, local_server
from .table import Row, at_least
from .workloads import MODEL, VOCAB_SIZE, Workload, model_folder

OURS, ALONE = "Tokenyard", "the engine alone"
_OUTRUN = 1.25  # A type of llama.cpp's that takes this much longer than the other gets no more turns.
_MOST_LOST = 0.1


class Race:
    def __init__(self, server: LocalServer, peers: dict[str, Peer], limits: Limits) -> None:
        self.server, self._peers, self._limits = server, peers, limits
        self._engine = load_model(MODEL, WorkerSettings(device="cpu"), Reporter(lambda report: None)).engine
        self._medians: dict[Workload, dict[str, float]] = {}
        self._check_same_model()

    def run(self, load: Workload, turns: int, with_engine: bool = False) -> dict[str, float]:
        """Each contender's median seconds. A workload is run only once."""
        if load in self._medians:
            return self._medians[load]
        with contextlib.ExitStack() as stack:
            seed = random.getrandbits(32) if load.decoding_only else None
            timers: dict[str, Callable[[], float]] = {OURS: functools.partial(self._time_server, load, seed)}
            if with_engine:
                timers[ALONE] = functools.partial(self._time_engine, load)
            for name, peer in self._peers.items():
                if load.decoding_only:
                    timers[name] = stack.enter_context(peer.after(*load.prompts(), load.output_tokens))
                else:
                    timers[name] = lambda peer=peer: peer.generate(load.prompts(), load.output_tokens)[1]
            times: dict[str, list[float]] = {name: [] for name in timers}
            for _ in range(turns):
                for name, timer in timers.items():
                    times[name].append(timer())
                best = min(min(times[name]) for name in self._peers)
                timers = {n: t for n, t in timers.items() if n not in self._peers or min(times[n]) < _OUTRUN * best}
        self._medians[load] = {name: statistics.median(own) for name, own in times.items()}
        return self._medians[load]

    def faster_peer(self, load: Workload) -> tuple[str, float]:
        return min(((name, self._medians[load][name]) for name in self._peers), key=lambda pair: pair[1])

    def row(self, what: str, load: Workload, target: float) -> Row:
        ours, (name, theirs) = self._medians[load][OURS], self.faster_peer(load)
        figures = load.show(ours), f"{name}: {load.show(theirs)}", load.show(load.least_seconds(self._limits))
        return Row(what, *figures, *at_least(theirs / ours, target))

    def services_row(self, what: str, load: Workload) -> Row:
        ours, alone = self._medians[load][OURS], self._medians[load][ALONE]
        lost = 1 - alone / ours
        verdict = f"{lost:.1%} lost", f"under {_MOST_LOST:.0%}", "met" if lost < _MOST_LOST else "missed"
        return Row(what, "as above", f"{ALONE}: {load.show(alone)}", "", *verdict)

    def _time_server(self, load: Workload, seed: int | None) -> float:
        settings = BenchSettings(
            num_prompts=load.streams,
            max_concurrency=load.streams,
            random_input_len=load.prompt_tokens,
            random_output_len=load.output_tokens,
            vocab_size=VOCAB_SIZE,
            seed=seed,
        )
        figures, errors = uvloop.run(measure(TargetSettings(self.server.url), settings))
        if errors or figures.output_tokens != load.streams * load.output_tokens:
            raise SystemExit(f"the server did not do the work: {errors or figures}")
        return figures.seconds - load.decoding_only * figures.first_token_ms["p50"] / 1000

    def _time_engine(self, load: Workload) -> float:
        length, greedy = load.prompt_tokens, Sampling(temperature=0)
        prompts, start = load.prompts(), time.perf_counter()
        for prompt in prompts:
            self._engine.scheduler.add(
                EngineSequence(None, prompt, length, length + load.output_tokens, greedy, VOCAB_SIZE)
            )
        while self._engine.busy:
            self._engine.step()
        return time.perf_counter() - start

    def _check_same_model(self) -> None:
        """Also warms everyone up."""
        body = {"prompt": "One, two, three, four, five,", "max_tokens": 8, "temperature": 0, "return_token_ids": True}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(f"{self.server.url}/completions", json.dumps(body).encode()) as response:
            (ours,) = json.load(response)["choices"]
        self._time_engine(Workload(1, 8, 8))
        for name, peer in self._peers.items():
            if peer.generate([ours["prompt_token_ids"]], 8)[0] != [ours["token_ids"]]:
                raise SystemExit(f"{name} gives another answer, so it is not running the same model")


@contextlib.contextmanager
def open_race(limits: Limits, serve_flags: Sequence[str]) -> Iterator[Race]:
    with tempfile.TemporaryDirectory() as scratch, local_server(MODEL, *serve_flags) as server:
        peers = {}
        for kind in TYPES:
            write_gguf(model_folder(), Path(scratch, kind), kind)
            peers[f"llama.cpp {kind}"] = Peer(Path(scratch, kind), usable_cores())
        yield Race(server, peers, limits)
