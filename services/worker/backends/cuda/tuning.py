"""Finds the fastest way to run each kind of product on this card: one of our tiles, or cuBLAS.

NVIDIA promises nothing about cuBLAS's order of sums, and it picks a kernel by the number of rows. So for answers to
repeat, it gets only those numbers of rows at which it was seen to give our kernel's very bits.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ....common.units import ceil_div
from .linears import CUBLAS, TUNED_ROWS, Linears, Operands, Product, Tuned, tuned_index
from .padding import padded_sizes
from .programs import Tile

_BYTES_TO_MISS_CACHE = 256 << 20  # In a real step every matrix comes from memory, and not from the L2 cache.
_FEWEST_CUBLAS_ROWS = 64  # For fewer it has kernels with other orders, and memory sets the pace anyway.
# Another order changes about one 16-bit output in 5,000. A product with fewer than this could agree by chance.
FEWEST_COMPARED = 1 << 17


def tune(linears: Linears, products: Sequence[Product], most_rows: int, reproducible: bool) -> Tuned:
    """For products of one kind, and up to `most_rows` rows."""
    first = products[0]
    generator = torch.Generator(first.weights.device).manual_seed(0)
    x = first.weights.new_empty((most_rows, first.inputs), dtype=linears.element).normal_(generator=generator)
    allowed = _rows_allowed_to_cublas(linears, first, x, reproducible)
    enough, tiles, cublas_wins = products[: ceil_div(_BYTES_TO_MISS_CACHE, first.weights.nbytes)], list[Tile](), []

    def run_all(way: Tile | None, operands: Operands) -> None:
        for product in enough:
            linears.run(way, product, operands)

    for tuned_rows in TUNED_ROWS[: tuned_index(most_rows) + 1]:
        rows, own = min(tuned_rows, most_rows), linears.candidates(first.format, tuned_rows)
        ways = [*own, *[CUBLAS] * any(tuned_index(each) == len(tiles) for each in allowed)]
        operands = Operands(x[:rows], linears.new_output(first, rows))
        times = linears.gpu.seconds([functools.partial(run_all, way, operands) for way in ways])
        best = min(times[: len(own)])
        tiles.append(own[times.index(best)])
        cublas_wins.append(min(times) < best)
    return Tuned(tiles, {rows for rows in allowed if cublas_wins[tuned_index(rows)]})


def same_bits(a: Tensor, b: Tensor) -> bool:
    return torch.equal(a.view(torch.uint8), b.view(torch.uint8))


def _rows_allowed_to_cublas(linears: Linears, product: Product, x: Tensor, reproducible: bool) -> Sequence[int]:
    is_quantized_head = product.to_float and product.format.code  # Its expansion could take gigabytes.
    if product.outputs % 4 or is_quantized_head:
        return ()
    if not reproducible:
        return range(1, len(x) + 1)
    fewest = max(_FEWEST_CUBLAS_ROWS, ceil_div(FEWEST_COMPARED, product.outputs))
    if not (sizes := [rows for rows in padded_sizes(len(x)) if rows >= fewest]):
        return ()
    tile = linears.candidates(product.format, len(x))[0]
    ours = linears.run(tile, product, Operands(x, linears.new_output(product, len(x))))
    return [rows for rows in sizes if _agrees(linears, product, x[:rows], ours[:rows])]


def _agrees(linears: Linears, product: Product, x: Tensor, ours: Tensor) -> bool:
    try:
        return same_bits(linears.run(CUBLAS, product, Operands(x, torch.empty_like(ours))), ours)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # It may have no kernel for this shape that leaves the sums whole.
        return False
