"""Kill, freeze and drain workers and tokenizers under load, and compare every answer with the undisturbed one."""

import argparse
import itertools
import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tests.faults import rig
from tests.support.servers import Front, Process, Processes, wait_for
from tokenyard.protocol import inference_pb2

from .tiny_model import tiny_model

_FAULTS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "drain": signal.SIGTERM}
_KINDS = ("worker", "tokenizer")
_DOORS = ("stream", "whole", "grpc")
_CLIENTS, _REQUESTS = 12, 24

Request = tuple[str, str, dict[str, Any]]  # A door, a prompt and the sampling.


@dataclass
class Outcome:
    faults: Counter[tuple[str, str]] = field(default_factory=Counter)
    outages: int = 0  # Faults that took the only replica that was up.
    moved: int = 0  # Times that an answer changed workers.
    same: int = 0
    different: int = 0
    lost: list[str] = field(default_factory=list)


def run(model: Path, faults: int, seed: int) -> Outcome:
    rng, outcome = random.Random(seed), Outcome()
    with Processes() as processes, ThreadPoolExecutor(_CLIENTS + 4) as pool:
        flags = {"worker": ("--cpu-threads=1", "--max-num-seqs=4", "--num-gpu-blocks-override=96"), "tokenizer": ()}
        workers, tokenizers = ([processes.service(kind, model, *flags[kind]) for _ in range(2)] for kind in _KINDS)
        more = [f"--tokenizer-address={tokenizers[1].address}", "--hang-timeout=1.5"]
        front = processes.router(tokenizers[0].address, *(worker.address for worker in workers), flags=more)
        front.await_peers(2)
        front.await_peers(2, "tokenizers")
        services = {service.address: pool.submit(lambda same: same, service) for service in workers + tokenizers}

        requests = [_random_request(rng, door) for door in itertools.islice(itertools.cycle(_DOORS), _REQUESTS)]
        cases, done, lock = [(each, _ask(front, each)) for each in requests], threading.Event(), threading.Lock()

        def client(own: random.Random) -> None:
            while not done.is_set():
                request, undisturbed = own.choice(cases)
                try:
                    is_same = _ask(front, request) == undisturbed
                except Exception as error:
                    outcome.lost.append(repr(error))
                    return
                with lock:
                    outcome.same, outcome.different = outcome.same + is_same, outcome.different + (not is_same)

        clients = [pool.submit(client, random.Random(rng.random())) for _ in range(_CLIENTS)]
        menu = list(itertools.product(_KINDS, _FAULTS))
        rounds = itertools.chain.from_iterable(rng.sample(menu, len(menu)) for _ in itertools.count())
        try:
            for kind, fault in itertools.islice(rounds, faults):
                due = outcome.same + outcome.different + rng.randint(_CLIENTS, 2 * _CLIENTS)
                wait_for(lambda due=due: outcome.lost or outcome.same + outcome.different >= due, "answers")
                if outcome.lost:
                    break
                _strike(front, services, kind, fault, rng, pool, outcome)
        finally:
            done.set()
        for each in (*clients, *services.values()):
            each.result()
        outcome.moved = int(front.metric("tokenyard_requests_moved_total"))
    return outcome


def _strike(
    front: Front,
    services: dict[str, Future[Process]],
    kind: str,
    fault: str,
    rng: random.Random,
    pool: ThreadPoolExecutor,
    outcome: Outcome,
) -> None:
    """Strike a service that holds answers. The next fault does not wait for its replacement."""
    peers = wait_for(lambda: (up := front.peers(f"{kind}s")) and any(p["answers"] for p in up.values()) and up, "work")
    address = rng.choice([address for address, peer in peers.items() if peer["answers"]])
    victim = services[address].result()
    rig.send_signal(victim, _FAULTS[fault])
    outcome.faults[kind, fault] += 1
    outcome.outages += len(peers) == 1
    wait_for(lambda: address not in front.peers(f"{kind}s"), "the router to notice")
    if fault == "freeze":
        rig.send_signal(victim, signal.SIGCONT)  # It wakes with stale work, which must do no harm.
    else:
        victim.wait()
        services[address] = pool.submit(victim.again)


def _random_request(rng: random.Random, door: str) -> Request:
    sampling = {
        "max_tokens": rng.randint(50, 400),
        "seed": rng.randrange(1000),
        "temperature": rng.choice([0, 0.7, 1.2]),
        "frequency_penalty": rng.choice([0, 0.6]),
        "repetition_penalty": rng.choice([1, 1.2]),
        "stop": rng.choice([[], ["Q"], [f"{letter}never" for letter in "abcdefghijklm"]]),
        "ignore_eos": rng.random() < 0.8,
    }
    prompt = rng.choice(["Oak and ash. ", "Élan, 木. "]) * rng.randint(1, 12)
    return door, prompt, sampling | rng.choice([{}, {"logprobs": 2}])


def _ask(front: Front, request: Request) -> object:
    door, prompt, sampling = request
    if door == "stream":
        return front.stream(prompt=prompt, **sampling).whole()
    if door == "whole":
        reply = front.complete(prompt=prompt, **sampling)
        return reply["choices"], reply["usage"]["completion_tokens"]
    whole = inference_pb2.GenerateResponse()
    text = ""
    for piece in front.grpc.Generate(inference_pb2.GenerateRequest(prompt=prompt, sampling=sampling), timeout=120):
        whole.MergeFrom(piece)
        text += piece.text
    return text, list(whole.token_ids), list(whole.logprobs), whole.finish_reason, whole.usage.completion_tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    with tiny_model() as model:
        start = time.monotonic()
        outcome = run(model, arguments.faults, arguments.seed)
    for kind in _KINDS:
        print(f"{kind + 's':<11}" + ", ".join(f"{outcome.faults[kind, fault]} {fault}s" for fault in _FAULTS))
    print(
        f"{outcome.faults.total()} faults in {time.monotonic() - start:.0f} s; {outcome.outages} took the only replica"
    )
    print(f"answers changed workers {outcome.moved} times")
    print(f"{outcome.same:,} answers were the same, {outcome.different} differed, {len(outcome.lost)} were lost")
    if outcome.lost or outcome.different:
        raise SystemExit("\n".join(["FAILED", *outcome.lost]))


if __name__ == "__main__":
    main()
