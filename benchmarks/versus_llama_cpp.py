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
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import uvloop

from tests.support.engines import SILENT
from tokenyard.cli.commands.clients.bench import measure
from tokenyard.cli.commands.clients.client_settings import BenchSettings, TargetSettings
from tokenyard.common.host import usable_cores
from tokenyard.common.settings.worker import WorkerSettings
from tokenyard.common.sources import open_source
from tokenyard.protocol.common_pb2 import Sampling
from tokenyard.worker.backends.cpu.native import processor_flags
from tokenyard.worker.engine.sequence import Sequence as EngineSequence
from tokenyard.worker.models.interface import RankAssignment
from tokenyard.worker.startup.build_engine import load_model
from tokenyard.worker.startup.description import describe

from .divergence import Divergence, our_predictions
from .limits import Limits
from .llama_cpp_peer import Peer, write_gguf
from .local_server import LocalServer, local_server
from .table import Row, at_least, at_most
from .workloads import VOCAB_SIZE, Workload, model_folder

Timer = Callable[[], float]
OURS, ROUNDING, ALONE = "Tokenyard", "--cpu-activations=bfloat16", "the engine alone"
RIVALS = {None: ("f16", "bf16"), "int8": ("Q8_0",), "int4": ("Q4_0",)}  # By --quantization.
_OUTRUN = 1.15  # A type and setting of llama.cpp's that takes this much longer than its best gets no more turns.
_FINALISTS = 2  # The most of them that do.
_MOST_LOST = 0.08


class Race:
    def __init__(
        self, servers: dict[str, LocalServer], peers: dict[str, Peer], folder: Path, quantization: str | None
    ) -> None:
        self.servers, self._peers, self._folder, self._quantization = servers, peers, folder, quantization
        self._settings = WorkerSettings(device="cpu", quantization=quantization)
        self._engine = load_model(str(folder), self._settings, SILENT).engine
        self._medians: dict[Workload, dict[str, float]] = {}
        self._check_same_model()

    def run(self, load: Workload, turns: int, with_engine: bool = False) -> dict[str, float]:
        """Each contender's median seconds, which for llama.cpp are its best setting's. A workload is run only once."""
        if load in self._medians:
            return self._medians[load]
        with contextlib.ExitStack() as stack:
            seed = random.getrandbits(32) if load.decoding_only else None
            ours: dict[str, Timer] = {
                name: functools.partial(self._time_server, name, load, seed) for name in self.servers
            }
            if with_engine:
                ours[ALONE] = functools.partial(self._time_engine, load)
            theirs = [
                (name, self._peer_timer(each, load, stack))
                for name, peer in self._peers.items()
                for each in peer.with_each_setting(0 if load.decoding_only else load.streams * load.prompt_tokens)
            ]
            times: dict[tuple[str, Timer], list[float]] = defaultdict(list)
            for _ in range(turns):
                for name, timer in (*ours.items(), *theirs):
                    times[name, timer].append(timer())
                best = min(min(times[each]) for each in theirs)
                theirs = [each for each in theirs if min(times[each]) < _OUTRUN * best]
                theirs = sorted(theirs, key=lambda each: min(times[each]))[:_FINALISTS]
        slowest_first = sorted(((statistics.median(own), name) for (name, _), own in times.items()), reverse=True)
        self._medians[load] = {name: seconds for seconds, name in slowest_first}
        return self._medians[load]

    def faster_peer(self, load: Workload) -> tuple[str, float]:
        return min(((name, self._medians[load][name]) for name in self._peers), key=lambda pair: pair[1])

    def row(self, what: str, load: Workload, target: float, limits: Limits | None, server: str = OURS) -> Row:
        ours, (name, theirs) = self._medians[load][server], self.faster_peer(load)
        limit = load.show(load.least_seconds(limits)) if limits else ""
        return Row(what, load.show(ours), f"{name}: {load.show(theirs)}", limit, *at_least(theirs / ours, target))

    def quality_rows(self, what: str, divergence: Divergence) -> Iterator[Row]:
        """A quantized model's speed counts only if these are met."""
        ((name, peer),) = self._peers.items()
        ours = divergence.of(our_predictions(self._folder, quantization=self._quantization))
        theirs = divergence.of(peer.predict)
        yield Row(f"{what} KL divergence", f"{ours:.3g}", f"{name}: {theirs:.3g}", "", *at_most(ours / theirs, 1))
        plan = describe(open_source(str(self._folder), SILENT, self._settings), self._settings).load_plan
        ours, theirs = plan.footprint(RankAssignment()).weight_bytes, peer.weight_bytes
        sizes = f"{ours / 2**20:.1f} MiB", f"{name}: {theirs / 2**20:.1f} MiB"
        yield Row(f"{what} the weights' memory", *sizes, "", *at_most(ours / theirs, 1))

    def services_row(self, what: str, load: Workload) -> Row:
        ours, alone = self._medians[load][OURS], self._medians[load][ALONE]
        lost = 1 - alone / ours
        verdict = f"{lost:.1%} lost", f"under {_MOST_LOST:.0%}", "met" if lost < _MOST_LOST else "missed"
        return Row(what, "as above", f"{ALONE}: {load.show(alone)}", "", *verdict)

    @staticmethod
    def _peer_timer(peer: Peer, load: Workload, stack: contextlib.ExitStack) -> Timer:
        if load.decoding_only:
            return stack.enter_context(peer.after(*load.prompts(), load.output_tokens))
        return lambda: peer.generate(load.prompts(), load.output_tokens)[1]

    def _time_server(self, name: str, load: Workload, seed: int | None) -> float:
        settings = BenchSettings(
            num_prompts=load.streams,
            max_concurrency=load.streams,
            random_input_len=load.prompt_tokens,
            random_output_len=load.output_tokens,
            vocab_size=VOCAB_SIZE,
            seed=seed,
        )
        figures, errors = uvloop.run(measure(TargetSettings(self.servers[name].url), settings))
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
        with opener.open(f"{self.servers[OURS].url}/completions", json.dumps(body).encode()) as response:
            (ours,) = json.load(response)["choices"]
        self._time_engine(short := Workload(1, 8, 8))
        for name in self.servers:
            self._time_server(name, short, None)
        for name, peer in self._peers.items():
            if peer.generate([ours["prompt_token_ids"]], 8)[0] != [ours["token_ids"]]:
                raise SystemExit(f"{name} gives another answer, so it is not running the same model")


@contextlib.contextmanager
def open_race(model: str, quantization: str | None, serve_flags: Sequence[str]) -> Iterator[Race]:
    flags, folder = [f"--quantization={quantization}"] * bool(quantization), model_folder(model)
    with contextlib.ExitStack() as stack:
        scratch, peers = stack.enter_context(tempfile.TemporaryDirectory()), {}
        for kind in RIVALS[quantization]:
            write_gguf(folder, path := Path(scratch, kind), kind)
            peers[f"llama.cpp {kind}"] = stack.enter_context(contextlib.closing(Peer(path, usable_cores())))
        servers = {OURS: stack.enter_context(local_server(model, *flags, *serve_flags))}
        if not (quantization or serve_flags) and "avx512_bf16" in processor_flags():
            servers[ROUNDING] = stack.enter_context(local_server(model, ROUNDING))
        yield Race(servers, peers, folder, quantization)
