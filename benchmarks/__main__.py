"""`make bench`: every speed and memory target on the CPU, in one table, and a plot of latency against throughput.

A whole run writes both to docs/. It exits with 1 if a target is missed.
"""

import argparse
import functools
import os
import subprocess
import sys
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from tokenyard.common.host import usable_cores
from tokenyard.worker.backends.cpu.native import supported_instruction_sets

from . import latency_plot, versus_transformers
from .divergence import Divergence
from .limits import Limits, Machine, measure_machine
from .table import HEADER, Row, write_into
from .versus_llama_cpp import OURS, ROUNDING, Race, open_race
from .workloads import (
    FIRST_TOKEN,
    LARGER_MODEL,
    LONG_CONTEXT,
    MODEL,
    ONE_STREAM,
    SIXTEEN_STREAMS,
    Workload,
    model_folder,
)

_DOCS = Path(__file__).parents[1] / "docs"


class _Contest(NamedTuple):
    what: str
    load: Workload
    turns: int
    target: float
    quantized_target: float | None
    with_engine: bool = False  # The engine alone runs too, for the smaller model in 16 bits.
    rounding_helps: bool = False


_CONTESTS = {
    "one-stream": _Contest("one stream", ONE_STREAM, 7, 1.5, 1.2, True),
    "16-streams": _Contest("16 streams", SIXTEEN_STREAMS, 3, 2.0, 1.5, True, True),
    "first-token": _Contest("first token", FIRST_TOKEN, 5, 1.6, 1.3, rounding_helps=True),
    "long-context": _Contest("decoding at a context of 4,096", LONG_CONTEXT, 3, 1.3, None),
}
_MODELS = {"135M": MODEL, "360M": LARGER_MODEL}
_WEIGHTS = {"16-bit": None, "int8": "int8", "int4": "int4"}
_PROGRAMS = ("relay", "step_python", "speculation")  # Each prints rows of the table.
_PARTS = (*_CONTESTS, "quality", "plot", "transformers", *_PROGRAMS)
_CURVE = (Workload(1, 128, 128), Workload(4, 128, 128), Workload(8, 128, 128), SIXTEEN_STREAMS)


def _plot(race: Race, turns: int) -> None:
    ours = {load: race.run(load, turns)[OURS] for load in _CURVE}
    curves = {f"{OURS}, through HTTP": ours, "llama.cpp's engine": {load: race.faster_peer(load)[1] for load in _CURVE}}
    latency_plot.draw(curves, f"{MODEL}, 128 tokens in and 128 out, on {usable_cores()} cores", _DOCS / "latency.svg")


def _program_rows(name: str) -> Iterator[Row]:
    done = subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], stdout=subprocess.PIPE, text=True)
    yield from (Row(*line[2:-2].split(" | ")) for line in done.stdout.splitlines() if line.startswith("| "))
    if done.returncode:
        yield Row(f"`benchmarks.{name}`", "it failed", verdict="missed")


def _race_rows(size: str, machine: Machine, options: argparse.Namespace, serve_flags: list[str]) -> Iterator[Row]:
    folder, parts, divergence = model_folder(_MODELS[size]), options.only or _PARTS, functools.cache(Divergence)
    for weights in options.weights or _WEIGHTS:
        quantization, label = _WEIGHTS[weights], f"{size}, {weights}:"
        is_main, limits = _MODELS[size] == MODEL and not quantization, None if quantization else Limits(machine, folder)
        with open_race(_MODELS[size], quantization, serve_flags) as race:
            for own in (_CONTESTS[part] for part in _CONTESTS if part in parts):
                if not (is_main or own.quantized_target):
                    continue
                race.run(own.load, options.turns or own.turns, is_main and own.with_engine)
                target = own.quantized_target if quantization else own.target
                yield race.row(f"{label} {own.what}", own.load, target, limits)
                if is_main and own.with_engine:
                    yield race.services_row("The services' cost there", own.load)
                if ROUNDING in race.servers and own.rounding_helps:
                    yield race.row("The same with bfloat16 activations", own.load, target, None, ROUNDING)
            if quantization and "quality" in parts:
                yield from race.quality_rows(label, divergence(folder))
            if is_main and "plot" in parts:
                _plot(race, options.turns or 1)


def _rows(machine: Machine, options: argparse.Namespace, serve_flags: list[str]) -> Iterator[Row]:
    parts, turns = options.only or _PARTS, options.turns
    if {*_CONTESTS, "quality", "plot"} & set(parts):
        for size in options.models or _MODELS:
            yield from _race_rows(size, machine, options, serve_flags)
    if "transformers" in parts:
        yield from versus_transformers.rows(turns or 3, serve_flags)
    for name in _PROGRAMS:
        if name in parts:
            yield from _program_rows(name)


def _processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    name = next((line.partition(": ")[2] for line in lines if line.startswith("model name")), os.uname().machine)
    return ", ".join([name, *supported_instruction_sets()[:1]])


def main() -> None:
    parser = argparse.ArgumentParser("make bench", description=__doc__, epilog="Other flags go to `tokenyard serve`.")
    parser.add_argument("--only", nargs="+", choices=_PARTS, help="print these rows, and write no table")
    parser.add_argument("--models", nargs="+", choices=_MODELS, help="race only these sizes of SmolLM2")
    parser.add_argument("--weights", nargs="+", choices=_WEIGHTS, help="race only these types")
    parser.add_argument("--turns", type=int, help="for each contender; the median counts")
    options, serve_flags = parser.parse_known_args()
    if hobbles := [name for name in os.environ if name.startswith(("OMP_", "GOMP_", "MKL_"))]:
        parser.error(f"unset {' and '.join(hobbles)}: the baselines' threads must be as they come")
    machine = measure_machine(usable_cores())
    versions = " and ".join(f"{name} {version(name)}" for name in ("llama-cpp-python", "transformers"))
    about = f"On {usable_cores()} cores ({_processor()}), which reach {machine}.\nThe baselines are {versions}.\n"
    print(about, HEADER, sep="\n", flush=True)
    rows = []
    for row in _rows(machine, options, serve_flags):
        print(row, flush=True)
        rows.append(row)
    if not (options.only or options.models or options.weights or serve_flags):
        write_into(_DOCS / "performance.md", _processor(), "\n".join([about, HEADER, *map(str, rows)]))
    sys.exit(any(row.verdict == "missed" for row in rows))


if __name__ == "__main__":
    main()
