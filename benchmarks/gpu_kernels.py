"""Times our kernels beside the card's bandwidth, cuBLAS and torch's attention.

Each figure has `ours` and `theirs` in seconds, and the `bytes` and `flops` that the work takes at the least.
"""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tests.support.kernels import Bench
from tokenyard.common.units import ceil_div
from tokenyard.worker.backends.composite import Code, Composite, Packing, SubmatrixForm
from tokenyard.worker.backends.cuda.gpu import Gpu
from tokenyard.worker.backends.cuda.linears import CUBLAS, Operands, Product
from tokenyard.worker.backends.cuda.programs import Tile
from tokenyard.worker.backends.cuda.tuning import tune
from tokenyard.worker.backends.dtypes import BFLOAT16
from tokenyard.worker.backends.ops import AttentionParams
from tokenyard.worker.backends.reference.cache import TorchCache
from tokenyard.worker.cache.spec import BLOCK_SIZE

from .gpu_shapes import Scale

Figures = dict[str, Any]
CODES = {"bfloat16": None, "int4": Code.INT4, "fp8": Code.FLOAT8}
_REPEATS = 7
_LAYERS = 8  # In one graph, so that a short kernel is timed, and not the host's replay of it.


def time_linears(gpu: Gpu, scale: Scale, weights: str) -> Figures:
    config, bench = scale.models["8B"], Bench(gpu, BFLOAT16)
    hidden, mlp, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    qkv = (heads + 2 * config["num_key_value_heads"]) * hidden // heads
    shapes = {"qkv": (qkv, hidden), "out": (hidden, hidden), "gate_up": (2 * mlp, hidden), "down": (hidden, mlp)}
    rows = [row for name, shape in shapes.items() for row in _linear(bench, name, shape, CODES[weights], scale)]
    return _about(gpu, scale) | {"rows": rows}


def time_experts(gpu: Gpu, scale: Scale) -> Figures:
    bench = Bench(gpu, BFLOAT16)
    return _about(gpu, scale) | {"rows": [row for name in CODES for row in _experts(bench, name, scale)]}


def time_attention(gpu: Gpu, scale: Scale) -> Figures:
    config, bench, context, long = scale.models["8B"], Bench(gpu, BFLOAT16), scale.context, scale.long_context
    heads, size = config["num_attention_heads"], config["hidden_size"] // config["num_attention_heads"]
    layer = bench.attention(tuple(range(0, heads + 1, heads // config["num_key_value_heads"])), size, positions=long)
    workloads = {
        "decode": (scale.decodes, 1, context),
        "decode alone": (1, 1, context),
        "prefill": (1, context, context),
        "decode, long": (1, 1, long),
        "6 drafts, long": (1, 6, long),
        "16 tokens, long": (1, 16, long),
        "128 tokens, long": (1, 128, long),
    }
    torch.backends.cuda.enable_cudnn_sdp(True)  # At these fixed shapes, torch may use its fastest.
    rows = [{"name": name} | _attention(bench, layer, *each, scale) for name, each in workloads.items()]
    return _about(gpu, scale) | {"rows": rows}


def _about(gpu: Gpu, scale: Scale) -> Figures:
    source, target = _random(gpu, 2, scale.cold_bytes // 2)
    (seconds,) = gpu.seconds([lambda: target.copy_(source)], _REPEATS)
    return {"card": gpu.name, "bandwidth": 2 * source.nbytes / seconds}


def _random(gpu: Gpu, *shape: int, spread: float = 1) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=gpu.place).normal_(0, spread)


def _matrix(bench: Bench, shape: tuple[int, int], code: Code | None, gated: bool, experts: int = 0) -> Composite:
    packing = Packing(code, 128 if shape[1] % 128 == 0 else 32, shape[1]) if code else None
    form = SubmatrixForm(*shape, 0, gated, packing, tuple(range(experts)))
    bench.ours.write_random_submatrix(submatrix := bench.ours.new_submatrix(form), form, 0)
    return Composite(((form, submatrix),), shape[0], gated)


def _linear(bench: Bench, name: str, shape: tuple[int, int], code: Code | None, scale: Scale) -> Iterator[Figures]:
    """Ours is the way that a reproducible worker's tuning picks. Theirs is cuBLAS's bare product in bfloat16."""
    gpu, linears, copies = bench.gpu, bench.linears, min(32, ceil_div(scale.cold_bytes, 2 * shape[0] * shape[1]))
    submatrices = [_matrix(bench, shape, code, name == "gate_up").submatrices[0] for _ in range(copies)]
    products, plain = [Product.of(*each, None, False) for each in submatrices], _random(gpu, copies, *shape)
    linears.build(products[0].format)
    gpu.split_sums(False)
    linears.tuned[products[0].kind] = tune(linears, products, max(scale.rows), reproducible=True)

    def run(way: Tile | None, operands: Operands) -> None:
        for product in products:
            linears.run(way, product, operands)

    for rows in scale.rows:
        operands = Operands(x := _random(gpu, rows, shape[1]), linears.new_output(products[0], rows))
        ways = list(dict.fromkeys([linears.choose(products[0], rows), *linears.candidates(products[0].format, rows)]))
        gpu.split_sums(False)
        times = [
            each / copies for each in gpu.seconds([functools.partial(run, way, operands) for way in ways], _REPEATS)
        ]
        gpu.split_sums(True)
        (theirs,) = gpu.seconds([lambda x=x: [x @ matrix.T for matrix in plain]], _REPEATS)
        yield {
            "name": f"{name}, {rows} rows{' (cuBLAS)' * (ways[0] is CUBLAS)}",
            "count": rows,
            "ours": times[0],
            "theirs": theirs / copies,
            "bytes": submatrices[0][0].size(BFLOAT16),
            "flops": 2 * rows * shape[0] * shape[1],
            "tiles": {str(way[:-1]): seconds for way, seconds in zip(ways, times, strict=True) if way},
        }


def _experts(bench: Bench, weights: str, scale: Scale) -> Iterator[Figures]:
    """Both products and the sorting. Theirs is cuBLAS with as many rows, but all on one matrix."""
    config, gpu = scale.models["experts"], bench.gpu
    hidden, width, experts = config["hidden_size"], config["moe_intermediate_size"], config["num_experts"]
    shapes = (2 * width, hidden), (hidden, width)
    up, down = (_matrix(bench, shape, CODES[weights], shape is shapes[0], experts) for shape in shapes)
    plain = [_random(gpu, *shape) for shape in shapes]

    def ours(x: Tensor, every_routes: list[Any]) -> None:
        for routes in every_routes:
            routes.tiles.clear()
            bench.ours.mixed_linear(bench.ours.mixed_linear(x, up, None, routes), down, None, routes)

    def theirs(pairs: Tensor) -> None:
        for _ in range(_LAYERS):
            (pairs @ plain[0].T)[:, :width] @ plain[1].T

    for tokens in scale.rows:
        routes = [bench.routes(tokens, experts, config["num_experts_per_tok"]) for _ in range(_LAYERS)]
        pairs, used = routes[0].experts.numel(), len(routes[0].experts.unique())
        works = [
            functools.partial(ours, _random(gpu, tokens, hidden), routes),
            functools.partial(theirs, _random(gpu, pairs, hidden)),
        ]
        own, other = (each / _LAYERS for each in gpu.seconds(works, _REPEATS))
        size = sum(matrix.submatrices[0][0].size(BFLOAT16) for matrix in (up, down)) * used // experts
        figures = {"ours": own, "theirs": other, "bytes": size, "flops": 6 * pairs * hidden * width}
        yield {"name": f"{weights}, {tokens} tokens", "count": tokens} | figures


def _attention(bench: Bench, layer: AttentionParams, sequences: int, count: int, context: int, scale: Scale) -> Figures:
    """Ours reads scattered blocks, and also rotates and stores. torch's gets contiguous keys, and only attends."""
    gpu, size, kernels = bench.gpu, layer.head_size, bench.ours.kernels
    runs = [(slot, context - count, count) for slot in range(sequences)]
    pages = (sequences * ceil_div(context, BLOCK_SIZE), 2, layer.kv_heads, BLOCK_SIZE, size)
    caches = [TorchCache(_random(gpu, *pages))]
    copies = min(_LAYERS, ceil_div(scale.cold_bytes, caches[0].pages.nbytes))
    caches += [TorchCache(_random(gpu, *pages)) for _ in range(copies - 1)]
    qkv = _random(gpu, sequences * count, (layer.heads + 2 * layer.kv_heads) * size)
    kernels.attend(qkv[:1], layer, caches[0], bench.batch([(0, 0, 1)]))  # It learns the layer's shape.
    batch = bench.batch(runs, appetites=kernels.appetites)
    queries = _random(gpu, sequences, layer.heads, count, size)
    contiguous = _random(gpu, copies, 2, sequences, layer.kv_heads, context, size)
    attend = functools.partial(scaled_dot_product_attention, queries, is_causal=count == context, enable_gqa=True)
    works = [
        lambda: [kernels.store_and_attend(qkv, layer, cache, batch) for cache in caches],
        lambda: [attend(keys, values) for keys, values in contiguous],
    ]
    ours, theirs = (each / copies for each in gpu.seconds(works, _REPEATS))
    flops = 4 * sequences * count * (context - (count - 1) / 2) * layer.heads * size
    return {"ours": ours, "theirs": theirs, "bytes": caches[0].pages.nbytes, "flops": flops}
