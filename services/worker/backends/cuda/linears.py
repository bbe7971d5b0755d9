"""Launches products, each in the way that was fastest on this card for its shape and about that many rows."""

import bisect
import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ....common.units import ceil_div
from ..dtypes import DType
from .gpu import Gpu
from .launch import Library
from .programs import TILES, KernelError, Tile, program

_TUNED_ROWS = (4, 16, 32, 64, 128, 256, 512, 1024, 2048)  # Each stands for the counts down to the one before.
_BYTES_TO_MISS_CACHE = 256 << 20  # In a real step every matrix comes from memory, and not from the L2 cache.
CUBLAS = None  # In place of a tile.


class Product(NamedTuple):
    matrix: Tensor
    bias: Tensor | None = None
    gated: bool = False
    to_logits: bool = False

    @property
    def kind(self) -> tuple[object, ...]:
        return self.matrix.shape, self.bias is None, self.gated, self.to_logits

    @property
    def outputs(self) -> int:
        return len(self.matrix) // 2 if self.gated else len(self.matrix)


class Linears:
    def __init__(self, gpu: Gpu, library: Library, dtype: DType) -> None:
        self._gpu, self._library, self._dtype = gpu, library, dtype
        self._programs = {tile: tile.program(dtype) for tile in TILES if tile.shared_bytes <= gpu.shared_bytes}
        self.tiles = list(self._programs)
        self.choices: dict[tuple[object, ...], list[Tile | None]] = {}  # By kind, for each of the tuned row counts.

    def build(self) -> None:
        self._library.build(self._programs.values())

    def candidates(self, rows: int) -> list[Tile]:
        """The likeliest to be fastest comes first."""
        tallest = min(max(rows, 16), max(tile.m for tile in self.tiles))
        shortest = tallest if rows >= 1024 else tallest // 4
        return sorted((tile for tile in self.tiles if shortest <= tile.m <= tallest), key=lambda tile: -tile.m)

    def choose(self, product: Product, rows: int) -> Tile | None:
        index = min(bisect.bisect_left(_TUNED_ROWS, rows), len(_TUNED_ROWS) - 1)
        tuned = self.choices.get(product.kind, ())
        return tuned[index] if index < len(tuned) else self.candidates(_TUNED_ROWS[index])[0]

    def run(self, tile: Tile | None, product: Product, x: Tensor, out: Tensor, picked: Tensor | None = None) -> Tensor:
        rows, inputs = len(out), product.matrix.shape[1]
        if inputs % 8:
            raise KernelError(f"a matrix has {inputs} inputs, and the kernel needs a multiple of 8")
        if tile is CUBLAS:
            return self._cublas(product, x if picked is None else x.index_select(0, picked), out)
        blocks = ceil_div(rows, tile.m) * ceil_div(product.outputs, tile.n // 2 if product.gated else tile.n)
        self._library.get(self._programs[tile], "linear", tile.shared_bytes)(
            blocks,
            tile.threads,
            out=None if product.to_logits else out,
            float_out=out if product.to_logits else None,
            x=x,
            picked=picked,
            matrix=product.matrix,
            bias=product.bias,
            rows=rows,
            outputs=product.outputs,
            inputs=inputs,
            gated=product.gated,
        )
        return out

    def new_output(self, product: Product, rows: int) -> Tensor:
        return product.matrix.new_empty((rows, product.outputs), dtype=torch.float32 if product.to_logits else None)

    def tune(self, products: Sequence[Product], most_rows: int, with_cublas: bool) -> None:
        """Time each way on products of one kind, for up to `most_rows` rows."""
        first, choices = products[0], []
        enough = products[: ceil_div(_BYTES_TO_MISS_CACHE, first.matrix.nbytes)]
        cublas = [CUBLAS] * (with_cublas and not (first.gated and first.outputs % 4))

        def run_all(way: Tile | None, x: Tensor, out: Tensor) -> None:
            for product in enough:
                self.run(way, product, x, out)

        for tuned in _TUNED_ROWS[: bisect.bisect_left(_TUNED_ROWS, most_rows) + 1]:
            rows, ways = min(tuned, most_rows), [*self.candidates(tuned), *cublas]
            x, out = first.matrix.new_empty((rows, first.matrix.shape[1])).normal_(), self.new_output(first, rows)
            times = self._gpu.seconds([functools.partial(run_all, way, x, out) for way in ways])
            choices.append(ways[times.index(min(times))])
        self.choices[first.kind] = choices

    def _cublas(self, product: Product, x: Tensor, out: Tensor) -> Tensor:
        y = x @ product.matrix.T if product.gated or product.to_logits else torch.mm(x, product.matrix.T, out=out)
        if product.bias is not None:
            y += product.bias
        if product.gated:
            gate = self._library.get(program("rowwise.cu", self._dtype), "gate")
            gate(len(out), 256, out=out, x=y, width=product.outputs)
        return out.copy_(y) if product.to_logits else out
