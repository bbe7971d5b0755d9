"""A plot of latency against throughput, as the streams grow."""

from collections.abc import Mapping
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .workloads import Workload


def draw(curves: Mapping[str, Mapping[Workload, float]], title: str, path: Path) -> None:
    """Each curve has the seconds in which each workload's requests, all sent at once, were answered."""
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    for name, curve in curves.items():
        points = {load.streams: (load.rate(seconds), seconds) for load, seconds in curve.items()}
        axes.plot(*zip(*points.values(), strict=True), marker="o", label=name)
        for streams, point in points.items():
            axes.annotate(str(streams), point, xytext=(-5, 5), textcoords="offset points", ha="right", size=8)
    axes.set(xlabel="Throughput, in output tokens a second", ylabel="Seconds until every answer is whole")
    axes.set(xlim=0, ylim=0)
    axes.set_title(title, size=10)
    axes.grid(alpha=0.3)
    axes.legend(title="By the number of streams")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(path, metadata={"Date": None})
