"""Kill, freeze, drain and replace services under load, and compare every answer with the undisturbed one."""

import argparse
import itertools
import random
import signal
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from tests.faults import rig
from tests.support.checkpoints import write_checkpoint
from tests.support.servers import Front, Process, Processes, free_port, wait_for
from tokenyard.client import Client

from .fault_traffic import Choice, Request, ask, random_requests

# Each with its share. Those that take seconds to recover from have the least.
FAULTS = {
    "worker killed": 12,
    "worker drained": 6,
    "worker frozen": 2,
    "weights changed": 3,
    "rank killed": 1,
    "tokenizer killed": 1,
    "tokenizer drained": 1,
    "tokenizer frozen": 1,
}
_SIGNALS = {"killed": signal.SIGKILL, "frozen": signal.SIGSTOP, "drained": signal.SIGTERM, "changed": signal.SIGTERM}
_CLIENTS, _REQUESTS = 10, 30
_NAME = "--served-model-name=tiny"
_WORKER = (_NAME, "--cpu-threads=1", "--max-num-seqs=6")
_ROUTER = ("--hang-timeout=1.5", "--kv-transfer=always", "--prefill-threshold=48")
_TIER = "--kv-offloading-size=0.001"
# Their caches are small enough to preempt, and give them different contexts. A pipeline has one rank's fingerprint, but
# blocks of another shape.
_WORKERS = (
    ("--num-gpu-blocks-override=61", "--role=prefill", _TIER),
    ("--num-gpu-blocks-override=62", "--spec-method=ngram", "--role=decode", _TIER),
    ("--num-gpu-blocks-override=63", "--spec-method=ngram"),
    ("--num-gpu-blocks-override=64", "-pp=2", _TIER),
)
_COUNTS = {
    "moved": "tokenyard_requests_moved_total",
    "preempted": "vllm:num_preemptions_total",
    "draft tokens accepted": "vllm:spec_decode_num_accepted_tokens_total",
    "bytes from host tiers": "tokenyard_kv_restored_bytes_total",
    "bytes from peers": "tokenyard_kv_fetched_bytes_total",
}


@dataclass
class Outcome:
    faults: Counter[str] = field(default_factory=Counter)
    counts: dict[str, int] = field(default_factory=dict)
    same: int = 0
    different: int = 0
    lost: list[str] = field(default_factory=list)


@dataclass(eq=False)
class _Replica:
    """One process after another, at one address."""

    kind: str
    flags: Sequence[str]
    weights: int = 0
    port: int = field(default_factory=free_port)
    process: Future[Process] = field(default_factory=Future)

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.port}"


class _Fleet:
    def __init__(self, processes: Processes, pool: ThreadPoolExecutor, models: Sequence[Path]) -> None:
        self._processes, self._pool, self._models = processes, pool, models
        workers = [_Replica("worker", (*_WORKER, *flags)) for flags in _WORKERS]
        self.tokenizers, self._pipeline = [_Replica("tokenizer", [_NAME]) for _ in range(2)], workers[-1]
        self.replicas = workers + self.tokenizers
        for replica in self.replicas:
            self._start(replica)
        flags = [f"--tokenizer-address={self.tokenizers[1].address}", *_ROUTER]
        self.front = processes.router(self.tokenizers[0].address, *(each.address for each in workers), flags=flags)
        self.front.await_peers(len(workers))
        self.front.await_peers(2, "tokenizers")

    def strike(self, fault: str, rng: random.Random) -> None:
        """Strike a service that holds answers. The next fault does not wait for its replacement."""
        subject, harm = fault.split()
        victim = rng.choice(wait_for(lambda: self._busy(subject), f"a {subject} at work"))
        process = victim.process.result()
        if subject == "rank":
            rng.choice(list(rig.ranks_of(process).values())).kill()
        else:
            rig.send_signal(process, _SIGNALS[harm])
        wait_for(lambda: victim.address not in self.front.peers(f"{victim.kind}s"), "the router to notice")
        if harm == "frozen":
            return rig.send_signal(process, signal.SIGCONT)  # It wakes with stale work, which must do no harm.
        victim.weights ^= subject == "weights"
        if subject == "weights":  # Its last answers have nowhere else to go.
            process.wait()
        self._start(victim, after=process)

    def _busy(self, subject: str) -> list[_Replica]:
        """The pipeline takes long to start, so only kills of a rank are for it. Prefill is too brief to wait for."""
        kind = "tokenizer" if subject == "tokenizer" else "worker"
        peers = self.front.peers(f"{kind}s")
        own = [each for each in self.replicas if (each is self._pipeline) == (subject == "rank")]
        ready = {each: peers[each.address] for each in own if each.process.done() and each.address in peers}
        return [each for each, peer in ready.items() if peer.get("answers") or peer.get("role") == "prefill"]

    def _start(self, replica: _Replica, after: Process | None = None) -> None:
        def start() -> Process:
            if after:
                after.wait()
            model = self._models[replica.weights]
            return self._processes.service(replica.kind, model, *replica.flags, f"--port={replica.port}")

        replica.process = self._pool.submit(start)


def run(models: Sequence[Path], faults: int, seed: int) -> Outcome:
    """`models` are two sets of weights."""
    rng, outcome, done, lock = random.Random(seed), Outcome(), threading.Event(), threading.Lock()
    with Processes() as processes, ThreadPoolExecutor(_CLIENTS + 8) as pool:
        fleet, requests = _Fleet(processes, pool, models), random_requests(rng, _REQUESTS)
        expected = dict(_undisturbed(model, fleet.tokenizers[0].address, requests) for model in models)

        def send(own: random.Random) -> None:
            with Client(fleet.front.grpc_address, timeout=120) as client:
                while not done.is_set():
                    number = own.randrange(len(requests))
                    try:
                        choices = ask(fleet.front, client, requests[number])
                    except Exception as error:
                        return outcome.lost.append(repr(error))
                    is_same = _is_as_expected(choices, {name: each[number] for name, each in expected.items()})
                    with lock:
                        outcome.same, outcome.different = outcome.same + is_same, outcome.different + (not is_same)

        clients = [pool.submit(send, random.Random(rng.random())) for _ in range(_CLIENTS)]
        try:
            for fault in itertools.islice(_faults(rng), faults):
                due = outcome.same + outcome.different + rng.randint(0, _CLIENTS)
                wait_for(lambda due=due: outcome.lost or outcome.same + outcome.different >= due, "answers")
                if outcome.lost:
                    break
                fleet.strike(fault, rng)
                outcome.faults[fault] += 1
        finally:
            done.set()
        for each in (*clients, *(replica.process for replica in fleet.replicas)):
            each.result()
        outcome.counts = {name: int(fleet.front.metric(metric)) for name, metric in _COUNTS.items()}
        outcome.counts["left prefill"] = int(fleet.front.metric(_COUNTS["moved"], cause="prefill"))
    return outcome


def _undisturbed(model: Path, tokenizer: str, requests: list[Request]) -> tuple[str, list[list[Choice]]]:
    """The fingerprint of a plain worker, and its answers to one request at a time."""
    with Processes() as processes:
        front: Front = processes.router(tokenizer, processes.service("worker", model, *_WORKER).address)
        front.await_health(200)
        with Client(front.grpc_address) as client:
            return client.model_info().fingerprint, [ask(front, client, request) for request in requests]


def _is_as_expected(choices: list[Choice], expected: dict[str, list[Choice]]) -> bool:
    return len(choices) == len(next(iter(expected.values()))) and all(
        any(choice == expected[name][index] for name in choice.fingerprints) for index, choice in enumerate(choices)
    )


def _faults(rng: random.Random) -> Iterator[str]:
    """One of each, and then by their shares."""
    menu = list(FAULTS)
    while True:
        yield from rng.sample(menu, len(menu))
        menu = list(Counter(FAULTS).elements())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        models, start = [write_checkpoint(Path(folder, str(n)), "Llama", seed=n) for n in range(2)], time.monotonic()
        outcome = run(models, arguments.faults, arguments.seed)
    print(f"{outcome.faults.total()} faults in {time.monotonic() - start:.0f} s")
    print(", ".join(f"{fault}: {outcome.faults[fault]}" for fault in FAULTS))
    print(", ".join(f"{name}: {count:,}" for name, count in outcome.counts.items()))
    print(f"{outcome.same:,} responses were the same, {outcome.different} differed, {len(outcome.lost)} were lost")
    if outcome.lost or outcome.different or not all(outcome.counts.values()):
        raise SystemExit("\n".join(["FAILED", *outcome.lost]))


if __name__ == "__main__":
    main()
