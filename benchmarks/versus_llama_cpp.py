"""`make bench`: Tokenyard through HTTP and all three services, against llama.cpp's engine alone.

The contenders take turns, so that a slow spell of the machine hits them all. Exits with 1 if a target is missed.
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
import llama_cpp
import uvloop

from tokenyard.cli.bench import measure
from tokenyard.cli.client_settings import BenchSettings, TargetSettings
from tokenyard.common.host import usable_cores
from tokenyard.common.units import format_bytes

from .llama_cpp_peer import TYPES, Peer, write_gguf
from .local_server import LocalServer, local_server

MODEL, VOCAB_SIZE = "HuggingFaceTB/SmolLM2-135M-Instruct", 49152
TARGET = 1.0
WEIGHTS_HELD_ONCE = 1.4  # The idle worker's whole memory, Python included, over the checkpoint's size.


@dataclass(frozen=True)
class Workload:
    name: str
    streams: int
    prompt_tokens: int
    output_tokens: int

    def show(self, seconds: float) -> str:
        tokens = self.streams * self.output_tokens
        return f"{seconds:.2f} s" if tokens == 1 else f"{tokens / seconds:.0f} tokens/s"


WORKLOADS = (
    Workload("One stream, 32 in, 128 out", 1, 32, 128),
    Workload("16 streams, 128 in, 128 out", 16, 128, 128),
    Workload("First token, 1,024 in", 1, 1024, 1),
)


def time_tokenyard(server: LocalServer, load: Workload) -> float:
    settings = BenchSettings(
        num_prompts=load.streams,
        max_concurrency=load.streams,
        random_input_len=load.prompt_tokens,
        random_output_len=load.output_tokens,
        vocab_size=VOCAB_SIZE,
    )
    figures, errors = uvloop.run(measure(TargetSettings(server.url), settings))
    if errors or figures.output_tokens != load.streams * load.output_tokens:
        raise SystemExit(f"the server did not do the work: {errors or figures}")
    return figures.seconds


def time_peer(peer: Peer, load: Workload) -> float:
    prompts = [random.choices(range(256, VOCAB_SIZE), k=load.prompt_tokens) for _ in range(load.streams)]
    return peer.generate(prompts, load.output_tokens)[1]


def check_same_model(server: LocalServer, peers: dict[str, Peer]) -> None:
    """Also warms everyone up."""
    body = {"prompt": "One, two, three, four, five,", "max_tokens": 8, "temperature": 0, "return_token_ids": True}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"{server.url}/completions", json.dumps(body).encode()) as response:
        (ours,) = json.load(response)["choices"]
    for name, peer in peers.items():
        if peer.generate([ours["prompt_token_ids"]], 8)[0] != [ours["token_ids"]]:
            raise SystemExit(f"llama.cpp in {name} gives another answer, so it is not running the same model")


def compare(server: LocalServer, peers: dict[str, Peer], repeats: int) -> bool:
    print(f"| Workload | Tokenyard | {' | '.join(f'llama.cpp {name}' for name in peers)} | Against the faster |")
    print("|---" * (len(peers) + 3) + "|")
    met = True
    for load in WORKLOADS:
        turns = [[time_tokenyard(server, load), *(time_peer(p, load) for p in peers.values())] for _ in range(repeats)]
        medians = [statistics.median(column) for column in zip(*turns, strict=True)]
        ratio = min(medians[1:]) / medians[0]
        met &= ratio >= TARGET
        print(f"| {load.name} | {' | '.join(map(load.show, medians))} | {ratio:.2f}× |", flush=True)
    return met


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Any other flag goes to `tokenyard serve`.")
    parser.add_argument("--repeats", type=int, default=5)
    options, serve_flags = parser.parse_known_args()
    folder = Path(huggingface_hub.snapshot_download(MODEL, allow_patterns=["config.json", "model.safetensors"]))
    weights = (folder / "model.safetensors").stat().st_size
    with tempfile.TemporaryDirectory() as scratch, local_server(MODEL, *serve_flags) as server:
        idle = server.resident_bytes()
        peers = {}
        for kind in TYPES:
            write_gguf(folder, Path(scratch, kind), kind)
            peers[kind] = Peer(Path(scratch, kind), usable_cores())
        check_same_model(server, peers)
        print(f"{MODEL}: {server.summary}\nllama-cpp-python {llama_cpp.__version__}; medians of {options.repeats}\n")
        met = compare(server, peers, options.repeats)
        print("\n| Resident memory | " + " | ".join(idle) + " |\n" + "|---" * (len(idle) + 1) + "|")
        for name, sizes in (("Ready", idle), ("After the runs", server.resident_bytes())):
            print(f"| {name} | {' | '.join(map(format_bytes, sizes.values()))} |")
    print(f"\nThe ready worker takes {idle['worker'] / weights:.2f}× the checkpoint's {format_bytes(weights)}.")
    if not met or idle["worker"] > WEIGHTS_HELD_ONCE * weights:
        sys.exit(f"A target was missed: {TARGET}× on each workload, within {WEIGHTS_HELD_ONCE}× the checkpoint.")


if __name__ == "__main__":
    main()
