"""How soon a foreseeable fault is reported, and how close the plan's memory is to what a worker then takes.

Run `python -m benchmarks.startup` on a quiet machine.
"""

import argparse
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.faults.foreseeable import FAULTS, copy_without_weights
from tests.support.checkpoints import write_checkpoint
from tests.support.real_shapes import write_minimax, write_qwen
from tokenyard.common.units import format_bytes

from .local_server import local_server

_PROGRAM = (sys.executable, "-m", "tokenyard")
_WRITERS = {
    "tiny": lambda folder: write_checkpoint(folder, "Llama", shard_size="40KB"),
    "Qwen2.5-72B": write_qwen,
    "MiniMax-M2": write_minimax,
}
_STREAMS, _PROMPT = 32, 250
_MEMORY_FLAGS = f"--skip-tokenizer-init --max-num-seqs {_STREAMS} --max-model-len 2048 --kv-cache-memory-bytes 160M"


def _timed(*arguments: object, **options: object) -> tuple[float, str]:
    start, streams = time.monotonic(), {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    command = [*_PROGRAM, *map(str, arguments), "--port=0", "--grpc-port=0"]
    output = subprocess.run(command, **streams, **options).stdout
    return time.monotonic() - start, output


def _time_faults() -> None:
    print("| Checkpoint | Named by `serve` | Median | Slowest | `check --plan-for 8x80GiB` |\n|---|---|---|---|---|")
    for name, write in _WRITERS.items():
        seconds = {}
        with tempfile.TemporaryDirectory() as scratch:
            whole = write(Path(scratch, "whole"))
            for what, fault in FAULTS.items():
                fault.damage(folder := copy_without_weights(whole, Path(scratch, "damaged")))
                env = os.environ | fault.env | {"CUDA_VISIBLE_DEVICES": ""}
                taken, output = _timed("serve", folder, *fault.flags.split(), env=env, cwd=folder)
                if re.search(fault.cause, output):
                    seconds[what] = taken
                else:
                    print(f"{name}, with {what}, gave:\n{output}", file=sys.stderr)
                shutil.rmtree(folder)
            planning, _ = _timed("check", whole, "--plan-for=8x80GiB")
        slowest, median = max(seconds, key=seconds.__getitem__), statistics.median(seconds.values())
        cells = f"{len(seconds)} of {len(FAULTS)} | {median:.1f} s | {seconds[slowest]:.1f} s: {slowest}"
        print(f"| {name} | {cells} | {planning:.1f} s |", flush=True)


def _measure_memory(model: str) -> None:
    print("| Layout | Planned for each rank | Measured peak | Worst error |\n|---|---|---|---|")
    for layout in ("-tp 1", "-tp 1 --dtype float32", "-tp 2", "-pp 2"):
        flags = f"{_MEMORY_FLAGS} {layout}".split()
        planned = [
            rank["total_bytes"] for rank in json.loads(_timed("check", model, *flags, "--json")[1])["plan"]["ranks"]
        ]
        with local_server(model, *flags) as server:
            with ThreadPoolExecutor(_STREAMS) as pool:  # More tokens than the cache holds.
                list(pool.map(lambda seed: _complete(server.url, seed), range(_STREAMS)))
            peaks = [_peak(process.pid) for process in server.ranks()]
        worst = max((plan / peak - 1 for plan, peak in zip(planned, peaks, strict=True)), key=abs)
        sizes = (" and ".join(map(format_bytes, each)) for each in (planned, peaks))
        print(f"| `{layout}` | {' | '.join(sizes)} | {worst:+.1%} |", flush=True)


def _complete(url: str, seed: int) -> None:
    body = {"prompt": random.Random(seed).choices(range(1000), k=_PROMPT), "max_tokens": 24, "ignore_eos": True}
    with urllib.request.urlopen(f"{url}/completions", json.dumps(body).encode()) as response:
        response.read()


def _peak(pid: int) -> int:
    return int(re.findall(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[0]) << 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="for the memory")
    parser.add_argument("--only", choices=("faults", "memory"))
    options = parser.parse_args()
    if options.only != "memory":
        _time_faults()
    if options.only != "faults":
        _measure_memory(options.model)


if __name__ == "__main__":
    main()
