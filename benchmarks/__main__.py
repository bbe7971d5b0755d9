"""`make bench`: every speed and memory target on the CPU, in one table, and a plot of latency against throughput.

A whole run writes both to docs/. It exits with 1 if a target is missed.
"""

import argparse
import os
import subprocess
import sys
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path

from tokenyard.common.host import usable_cores
from tokenyard.worker.backends.cpu.native import supported_instruction_sets

from . import latency_plot, versus_transformers
from .limits import Limits, measure_machine
from .table import HEADER, Row, write_into
from .versus_llama_cpp import OURS, Race, open_race
from .workloads import FIRST_TOKEN, LONG_CONTEXT, MODEL, ONE_STREAM, SIXTEEN_STREAMS, Workload, model_folder

_DOCS = Path(__file__).parents[1] / "docs"
# What it is, its target, its turns, and whether the engine alone runs too.
_RACES = {
    "one-stream": ("One stream, 32 in, 128 out", ONE_STREAM, 1.4, 7, True),
    "16-streams": ("16 streams, 128 in, 128 out", SIXTEEN_STREAMS, 2.0, 3, True),
    "first-token": ("First token, 1,024 in", FIRST_TOKEN, 1.6, 3, False),
    "long-context": ("Decoding at a context of 4,096", LONG_CONTEXT, 1.3, 3, False),
}
_PROGRAMS = ("relay", "step_python", "speculation")  # Each prints rows of the table.
_PARTS = (*_RACES, "plot", "transformers", *_PROGRAMS)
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


def _rows(parts: list[str], limits: Limits, turns: int | None, serve_flags: list[str]) -> Iterator[Row]:
    if {*_RACES, "plot"} & set(parts):
        with open_race(limits, serve_flags) as race:
            for what, load, target, usual_turns, with_engine in (_RACES[part] for part in _RACES if part in parts):
                race.run(load, turns or usual_turns, with_engine)
                yield race.row(what, load, target)
                if with_engine:
                    yield race.services_row("The services' cost there", load)
            if "plot" in parts:
                _plot(race, turns or 1)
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
    parser.add_argument("--turns", type=int, help="for each contender; the median counts")
    options, serve_flags = parser.parse_known_args()
    if hobbles := [name for name in os.environ if name.startswith(("OMP_", "GOMP_", "MKL_"))]:
        parser.error(f"unset {' and '.join(hobbles)}: the baselines' threads must be as they come")
    machine = measure_machine(usable_cores())
    versions = " and ".join(f"{name} {version(name)}" for name in ("llama-cpp-python", "transformers"))
    about = f"On {usable_cores()} cores ({_processor()}), which reach {machine}.\nThe baselines are {versions}.\n"
    print(about, HEADER, sep="\n", flush=True)
    rows = []
    for row in _rows(options.only or list(_PARTS), Limits(machine, model_folder()), options.turns, serve_flags):
        print(row, flush=True)
        rows.append(row)
    if not (options.only or serve_flags):
        write_into(_DOCS / "performance.md", "\n".join([about, HEADER, *map(str, rows)]))
    sys.exit(any(row.verdict == "missed" for row in rows))


if __name__ == "__main__":
    main()
