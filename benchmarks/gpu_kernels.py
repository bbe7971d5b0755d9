"""Times our kernels beside the card's bandwidth, cuBLAS and torch's attention."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tokenyard.common.units import ceil_div
from tokenyard.worker.backends.cuda.gpu import Gpu
from tokenyard.worker.backends.cuda.linears import Product
from tokenyard.worker.backends.cuda.ops import KernelOps
from tokenyard.worker.backends.cuda.programs import Tile
from tokenyard.worker.backends.cuda.runner import CudaRunner
from tokenyard.worker.backends.dtypes import BFLOAT16
from tokenyard.worker.backends.interface import StepLimits
from tokenyard.worker.backends.ops import AttentionParams
from tokenyard.worker.backends.reference.cache import TorchCache
from tokenyard.worker.backends.slot_table import SlotLayout
from tokenyard.worker.cache.manager import NewBlocks
from tokenyard.worker.cache.spec import BLOCK_SIZE
from tokenyard.worker.engine.step import Step

from .gpu_shapes import Scale

Figures = dict[str, Any]
_REPEATS = 7


def time_kernels(gpu: Gpu, config: dict[str, Any], scale: Scale) -> Figures:
    kernels, source = KernelOps(gpu, BFLOAT16), _random(gpu, scale.cold_bytes // 2)
    kernels.linears.build()
    target = torch.empty_like(source)
    (seconds,) = gpu.seconds([lambda: target.copy_(source)], _REPEATS)
    hidden, mlp, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    kv_heads, head_size = config["num_key_value_heads"], hidden // heads
    matrices = {
        "qkv": ((heads + 2 * kv_heads) * head_size, hidden),
        "out": (hidden, hidden),
        "gate_up": (2 * mlp, hidden),
        "down": (hidden, mlp),
    }
    layer = AttentionParams(tuple(range(0, heads + 1, heads // kv_heads)), head_size, head_size, None)
    workloads = {"decode": (scale.decodes, 1), "decode alone": (1, 1), "prefill": (1, scale.context)}
    return {
        "card": gpu.name,
        "bandwidth": 2 * source.nbytes / seconds,
        "linears": [row for name, shape in matrices.items() for row in _linear(gpu, kernels, name, shape, scale)],
        "attention": {name: _attention(gpu, kernels, layer, *each, scale) for name, each in workloads.items()},
    }


def _random(gpu: Gpu, *shape: int, spread: float = 1) -> Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=gpu.place).normal_(0, spread)


def _linear(gpu: Gpu, kernels: KernelOps, name: str, shape: tuple[int, int], scale: Scale) -> list[Figures]:
    """Ours is the tile that a worker's tuning picks. cuBLAS is the bare product, with no activation."""
    linears, copies = kernels.linears, min(32, ceil_div(scale.cold_bytes, 2 * shape[0] * shape[1]))
    products = [Product(_random(gpu, *shape, spread=shape[1] ** -0.5), None, name == "gate_up") for _ in range(copies)]
    linears.tune(products, max(scale.rows), with_cublas=False)

    def run(tile: Tile | None, x: Tensor, out: Tensor) -> None:
        for product in products:
            linears.run(tile, product, x, out) if tile else torch.mm(x, product.matrix.T)

    figures = []
    for rows in scale.rows:
        x, out = _random(gpu, rows, shape[1]), linears.new_output(products[0], rows)
        chosen = linears.choose(products[0], rows)
        ways = list(dict.fromkeys([None, chosen, *linears.candidates(rows)]))
        works = [functools.partial(run, way, x, out) for way in ways]
        cublas, *times = (each / copies for each in gpu.seconds(works, _REPEATS))
        tiles = {str(tuple(tile or ())): seconds for tile, seconds in zip(ways[1:], times, strict=True)}
        size = products[0].matrix.nbytes
        figures.append({"name": name, "rows": rows, "bytes": size, "ours": times[0], "cublas": cublas, "tiles": tiles})
    return figures


def _attention(
    gpu: Gpu, kernels: KernelOps, layer: AttentionParams, sequences: int, count: int, scale: Scale
) -> Figures:
    """Ours reads scattered blocks, and torch's gets contiguous keys. One long sequence fits in the L2 cache."""
    context, size, slots = scale.context, layer.head_size, list(range(sequences))
    blocks = torch.randperm(sequences * context // BLOCK_SIZE, device="cpu").view(sequences, -1).tolist()
    runs = [NewBlocks(slot, 0, blocks[slot]) for slot in slots]
    step = Step([], [], runs, slots, [context - count] * sequences, [count] * sequences, [0] * sequences)
    limits = StepLimits(sequences, sequences * count, SlotLayout(1, context + 1))
    batch: Any = CudaRunner(gpu, lambda batch: batch.slots, lambda logits, _: logits, limits, False).feed(step)[1]
    cache = _random(gpu, sequences * len(blocks[0]), 2, layer.kv_heads, BLOCK_SIZE, size)
    qkv = _random(gpu, sequences * count, (layer.heads + 2 * layer.kv_heads) * size)
    queries = _random(gpu, sequences, layer.heads, count, size)
    keys, values = _random(gpu, 2, sequences, layer.kv_heads, context, size)
    works = [
        lambda: kernels.attend(qkv, layer, TorchCache(cache), batch),
        lambda: scaled_dot_product_attention(queries, keys, values, is_causal=count > 1, enable_gqa=True),
    ]
    ours, theirs = gpu.seconds(works, _REPEATS)
    return {"bytes": cache.nbytes, "ours": ours, "torch": theirs}
