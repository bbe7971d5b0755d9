"""`make gpu-check`'s figures as Markdown, for the performance page. What was not timed is left out."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from .gpu_shapes import Scale

Figures = dict[str, Any]  # By the job's name.
_ABOUT_THEIRS = {
    "linears": "cuBLAS's bare product in bfloat16",
    "experts": "cuBLAS in bfloat16, with all the rows on one matrix",
    "attention": "torch's attention on contiguous keys",
}


def report(figures: Figures, scale: Scale) -> str:
    """The targets come last, where the end of a log shows them."""
    kernels = [line for name, own in figures.items() if "rows" in own for line in _kernels(name, own)]
    return "\n".join([*kernels, *_sums(figures), *_models(figures, scale), *_targets(figures, scale)])


def _table(about: str, heads: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    lines = [f"| {' | '.join(map(str, row))} |" for row in rows]
    return [about, "", f"| {' | '.join(heads)} |", "|---" * len(heads) + "|", *lines, ""] if lines else []


def _kernels(name: str, own: Figures) -> list[str]:
    bandwidth, theirs = own["bandwidth"], _ABOUT_THEIRS[name.split()[0]]
    about = f"{name.capitalize()} on {own['card']}, which copies at {bandwidth / 1e12:.2f} TB/s, against {theirs}:"

    def cells(row: Figures) -> list[str]:
        ours = row["ours"]
        shares = row["bytes"] / ours / bandwidth, row["theirs"] / ours
        return [row["name"], f"{1e6 * ours:.1f}", f"{row['flops'] / ours / 1e12:.0f}", *(f"{x:.0%}" for x in shares)]

    return _table(about, ["Work", "µs", "TFLOP/s", "Of the bandwidth", "Of their speed"], map(cells, own["rows"]))


def _sums(figures: Figures) -> list[str]:
    if not (sums := figures.get("sums")):
        return []
    ways = list(next(iter(sums["seconds"].values())))
    rows = (
        [count, *(f"{1e6 * own[way]:.1f}" if way in own else "" for way in ways)]
        for count, own in sums["seconds"].items()
    )
    return _table(f"An all-reduce over {sums['ranks']} GPUs, in µs:", ["Rows", *ways], rows)


def _models(figures: Figures, scale: Scale) -> list[str]:
    columns = {
        "one_stream": "One stream, tokens/s",
        "sampled": "With top-k and top-p",
        "many_streams": f"{scale.streams} streams",
        "first_token": f"First token of {scale.context:,}, ms",
        "short_turn": f"16 tokens on {scale.long_context:,} cached, ms",
        "mixed_step": "A step that decodes and prefills, ms",
        "start": "Start, s",
    }
    rows = (
        [name.removeprefix("model "), *(f"{own[key]:.1f}" if key in own else "" for key in columns)]
        for name, own in figures.items()
        if "one_stream" in own
    )
    about = f"Whole models with random weights, with {scale.prompt} tokens in and {scale.answer} out:"
    return _table(about, ["Model", *columns.values()], rows)


def _targets(figures: Figures, scale: Scale) -> list[str]:
    rows = (
        [what, least, f"{value:.1f}", "met" if value >= least else "MISSED"]
        for what, value, least in _measured_targets(figures, scale)
    )
    return _table("The targets, which are for an H100:", ["What", "Target", "Measured", ""], rows)


def _measured_targets(figures: Figures, scale: Scale) -> Iterator[tuple[str, float, int]]:
    def total(job: str, key: str, count: int) -> float:
        return float(sum(row[key] for row in figures[job]["rows"] if row["count"] == count))

    for model, least in (("8B", 175), ("8B-int4", 350)):
        if own := figures.get(f"model {model}"):
            yield f"{model}, tokens/s on one stream", own["one_stream"], least
    if (own := figures.get("model 8B")) and (free := figures.get("model 8B not-reproducible")):
        shares = [own[key] / free[key] for key in ("one_stream", "many_streams")]
        yield "% of the speed of `--no-reproducible`", 100 * min(*shares, free["first_token"] / own["first_token"]), 95
    most = max(scale.rows)
    for job, least in (("linears bfloat16", 90), ("linears int4", 70), ("linears fp8", 70), ("experts", 70)):
        if job in figures:
            yield (
                f"{job}, % of cuBLAS at {most:,} rows",
                100 * total(job, "theirs", most) / total(job, "ours", most),
                least,
            )
    if own := figures.get(job := "linears bfloat16"):
        slowest = min(total(job, "bytes", count) / total(job, "ours", count) for count in scale.rows if count <= 16)
        yield f"{job}, % of the bandwidth up to 16 rows", 100 * slowest / own["bandwidth"], 90
    if own := figures.get("attention"):
        decode, prefill = (next(row for row in own["rows"] if row["name"] == name) for name in ("decode", "prefill"))
        yield "prefill attention, TFLOP/s", prefill["flops"] / prefill["ours"] / 1e12, 330
        yield "decode attention, % of the bandwidth", 100 * decode["bytes"] / decode["ours"] / own["bandwidth"], 80
