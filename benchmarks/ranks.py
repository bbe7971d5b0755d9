"""What splitting a model costs and gives on the CPU: each rank's memory against its share, and a pipeline's overlap.

Run `python -m benchmarks.ranks` on a quiet machine. The ranks are real processes, with one thread each.
"""

import argparse
import os
import random
import re
import tempfile
import time
from pathlib import Path
from typing import Any

from tests.support.engines import load, make_sequence, run
from tests.support.ranks import run_group
from tokenyard.worker.backends.cpu.recording import Program
from tokenyard.worker.models import builtin

from .downloads import download

_SETTINGS = {"device": "cpu", "cpu_threads": 1, "max_model_len": 2048, "enable_prefix_caching": False}
_LAYOUTS = {
    "-tp 2": {"tensor_parallel_size": 2},
    "-tp 3": {"tensor_parallel_size": 3},
    "-pp 2": {"pipeline_parallel_size": 2},
    "-pp 3, split 4,19,7": {"pipeline_parallel_size": 3, "pp_layer_partition": "4,19,7"},
    "-tp 2 -pp 2": {"tensor_parallel_size": 2, "pipeline_parallel_size": 2},
}
_STREAMS, _PROMPT, _ANSWER = 16, 128, 64


def _instrument(rank: int) -> None:
    """Have a rank note its peak memory while it loads, and when it computes."""
    notes = (Path(os.environ["NOTES"]) / str(rank)).open("w", buffering=1)
    allocate, read, compute = builtin.allocate_weights, builtin.read_weights, Program.run
    before = []

    def noted_allocate(*arguments: Any) -> Any:
        Path("/proc/self/clear_refs").write_text("5")  # Starts the peak afresh.
        before.append(_memory("VmRSS"))
        return allocate(*arguments)

    def noted_read(plan: Any, weights: Any, backend: Any, *more: Any) -> Any:
        digests = read(plan, weights, backend, *more)
        print(_memory("VmHWM") - before[0], plan.bytes_in_memory(backend.dtype), file=notes)
        return digests

    def noted_compute(program: Program) -> None:
        start = time.monotonic()
        compute(program)
        print(start, time.monotonic(), file=notes)

    builtin.allocate_weights, builtin.read_weights, Program.run = noted_allocate, noted_read, noted_compute


def _memory(field: str) -> int:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10


def _do_nothing(model: Any) -> None:
    pass


def _generate(model: Any) -> list[tuple[float, float, int]]:
    """The start, the end and the tokens: of one stream, and of many."""
    rng, runs = random.Random(0), []
    for streams in (1, 1, _STREAMS):  # The first warms up.
        prompts = [rng.choices(range(model.info.model.vocab_size), k=_PROMPT) for _ in range(streams)]
        start = time.monotonic()
        run(model, [make_sequence(model, prompt, _ANSWER, logprobs=None) for prompt in prompts])
        runs.append((start, time.monotonic(), streams * _ANSWER))
    return runs[1:]


def _overlap(first: list[list[float]], second: list[list[float]], start: float, end: float) -> float:
    """The share of the time in which both computed."""
    both = (min(a[1], b[1], end) - max(a[0], b[0], start) for a in first for b in second)
    return sum(seconds for seconds in both if seconds > 0) / (end - start)


def main() -> None:
    from benchmarks import ranks  # By the name under which the ranks import it.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name, with 30 layers")
    folder = str(download(parser.parse_args().model))
    alone = [tokens / (end - start) for start, end, tokens in _generate(load(folder, **_SETTINGS))]
    print(f"One rank: {alone[0]:.0f} tokens/s on one stream, and {alone[1]:.0f} on {_STREAMS}\n")
    print(f"| Layout | Worst peak against a rank's share | One stream | {_STREAMS} streams | Both stages at work |")
    print("|---|---|---|---|---|")
    for name, layout in _LAYOUTS.items():
        timed = layout.get("tensor_parallel_size", 1) * layout.get("pipeline_parallel_size", 1) <= (os.cpu_count() or 1)
        with tempfile.TemporaryDirectory() as scratch:
            job, options = ranks._generate if timed else ranks._do_nothing, {"prepare": ranks._instrument, **_SETTINGS}
            runs = run_group(job, folder, layout, env=lambda _, notes=scratch: {"NOTES": notes}, **options)
            lines = [path.read_text().splitlines() for path in sorted(Path(scratch).iterdir())]
        notes = [[[float(word) for word in line.split()] for line in own] for own in lines]
        cells = [f"{max(own[0][0] / own[0][1] for own in notes):.2f}×", "", "", ""]
        if timed:
            cells[1:3] = (f"{n / (end - start) / one:.2f}×" for (start, end, n), one in zip(runs, alone, strict=True))
        if timed and name == "-pp 2":
            cells[3] = f"{_overlap(notes[0][1:], notes[1][1:], *runs[1][:2]):.0%}"
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
