"""What `make gpu-check` prints of its figures. A part that failed is left out."""

from collections.abc import Iterator
from typing import Any

from .gpu_shapes import Scale

ENGINES = ("reproducible", "not-reproducible", "transformers")


def report(figures: dict[str, Any], scale: Scale) -> Iterator[str]:
    for model in scale.models:
        if kernels := figures.get(f"{model} kernels"):
            yield from _kernels(model, kernels, scale)
        yield f"\n{model + ', tokens/s':<22}{'1 stream':>10}{f'{scale.streams} streams':>13}   first of {scale.context}"
        for name in (*ENGINES, "4-bit"):
            if each := figures.get(f"{model} {name}"):
                more = f"   sampled {each['sampled']:.0f}, start {each['start']:.0f} s" if "start" in each else ""
                rates = f"{each['one_stream']:>10.1f}{each['many_streams']:>13.0f}"
                yield f"{name:<22}{rates}{1000 * each['first_token']:>13.0f} ms{more}"
    if sums := figures.get("nccl sums"):
        yield f"\nSums over {sums['ranks']} ranks on {sums['gpus']} GPUs, µs{'own order':>12}{'rank order':>12}"
        for rows, (own, ordered) in sums["seconds"].items():
            yield f"{f'{rows} rows':<33}{1e6 * own:>12.1f}{1e6 * ordered:>12.1f}"
    yield "\nTargets, which are for an H100: 8B in bfloat16, reproducible"
    for what, value, least in _targets(figures, scale):
        yield f"{'met' if value >= least else 'MISSED':<7}{what}: {value:.1f}, of {least}"


def _kernels(model: str, kernels: dict[str, Any], scale: Scale) -> Iterator[str]:
    bandwidth = kernels["bandwidth"]
    yield f"\n{model} on {kernels['card']}, which copies at {bandwidth / 1e12:.2f} TB/s"
    yield f"{'':<22}{'µs':>10}{'of bandwidth':>14}{'of theirs':>11}"
    rows = [(f"{each['name']}, {each['rows']} rows", each, each["cublas"]) for each in kernels["linears"]]
    rows += [(f"attention {name}", each, each["torch"]) for name, each in kernels["attention"].items()]
    for name, each, theirs in rows:
        ours = each["ours"]
        yield f"{name:<22}{1e6 * ours:>10.1f}{each['bytes'] / ours / bandwidth:>14.0%}{theirs / ours:>11.0%}"
    yield f"Theirs is the speed of cuBLAS or of torch's attention. Decode: {scale.decodes} contexts of {scale.context}."


def _targets(figures: dict[str, Any], scale: Scale) -> Iterator[tuple[str, float, int]]:
    if engine := figures.get("8B reproducible"):
        yield "tokens/s on one stream", engine["one_stream"], 165
    if not (kernels := figures.get("8B kernels")):
        return

    def layer(key: str, rows: int) -> float:
        return float(sum(each[key] for each in kernels["linears"] if each["rows"] == rows))

    bandwidth, most, decode = kernels["bandwidth"], max(scale.rows), kernels["attention"]["decode"]
    slowest = min(layer("bytes", rows) / layer("ours", rows) for rows in scale.rows if rows <= 16)
    yield "% of bandwidth, a layer's linears up to 16 rows", 100 * slowest / bandwidth, 90
    yield f"% of cuBLAS, a layer's linears at {most} rows", 100 * layer("cublas", most) / layer("ours", most), 60
    yield "% of bandwidth, decode attention", 100 * decode["bytes"] / decode["ours"] / bandwidth, 80
