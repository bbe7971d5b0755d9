"""Launches products, plain or quantized, each in the way that tuning chose for its shape and about that many rows."""

import bisect
from collections.abc import Callable, Container, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ....common.units import ceil_div
from ..composite import Code, SubmatrixForm
from ..dtypes import DType
from ..gating import SILU, Gating
from ..reference.submatrices import TorchSubmatrix
from .gpu import Gpu
from .launch import Library
from .programs import KernelError, Tile, WeightFormat, expand_program, program

TUNED_ROWS = (4, 16, 32, 64, 128, 256, 512, 1024, 2048)  # Each stands for the counts down to the one before.
CUBLAS = None  # In place of a tile.
_THREADS = 256


class Product(NamedTuple):
    """A matrix, or a submatrix of a composite one, with what is done to its sums."""

    weights: Tensor  # [rows, inputs], of elements or of codes in words. Experts have a stack of those.
    bias: Tensor | None = None
    gated: bool = False
    to_float: bool = False
    format: WeightFormat = WeightFormat()
    scales: Tensor | None = None
    places: Tensor | None = None  # Of experts.
    gating: Gating = SILU

    @classmethod
    def of(cls, form: SubmatrixForm, submatrix: TorchSubmatrix, bias: Tensor | None, to_float: bool) -> "Product":
        """`bias` is the whole matrix's."""
        bias, places = None if bias is None else bias[form.column :], submatrix.places if form.experts else None
        return cls(
            submatrix.weights, bias, form.gated, to_float, WeightFormat.of(form.packing), submatrix.scales, places
        )

    @property
    def kind(self) -> tuple[object, ...]:
        return self.weights.shape, self.bias is None, self.gated, self.to_float, self.format

    @property
    def factors(self) -> Tensor | None:
        """The rows of scales, if each starts with a factor for its sums."""
        return self.scales if self.format.code is Code.FLOAT4 else None

    @property
    def rows(self) -> int:
        return self.weights.shape[-2]

    @property
    def inputs(self) -> int:
        return self.weights.shape[-1] * (32 // self.format.code.bits if self.format.code else 1)

    @property
    def outputs(self) -> int:
        return self.rows // 2 if self.gated else self.rows


class Routed(NamedTuple):
    """How rows meet experts."""

    experts: int  # All of the layer's.
    sort: Callable[[int], tuple[Tensor, Tensor]]  # For a tile's height: the tiles and the pairs, as in experts.cu.
    bias_stride: int = 0


class Operands(NamedTuple):
    x: Tensor
    out: Tensor
    picked: Tensor | None = None  # The rows of x to use.
    column: int = 0  # Where in `out` the products go.
    routed: Routed | None = None
    heads: int = 1  # They lie side by side in `x` and in `out`, and each has a matrix of the stack.


class Tuned(NamedTuple):
    tiles: Sequence[Tile] = ()  # For each of TUNED_ROWS.
    cublas_rows: Container[int] = ()  # The exact numbers of rows that go to cuBLAS.


def tuned_index(rows: int) -> int:
    return min(bisect.bisect_left(TUNED_ROWS, rows), len(TUNED_ROWS) - 1)


class Linears:
    def __init__(self, gpu: Gpu, library: Library, dtype: DType) -> None:
        self.gpu, self._library, self._dtype = gpu, library, dtype
        self.element: torch.dtype = getattr(torch, dtype.name)
        self._rowwise = program("rowwise.cu", dtype)
        self.tuned: dict[tuple[object, ...], Tuned] = {}  # By kind.
        self.observer: Callable[[Product, Operands], None] | None = None  # For the self-test.

    def tiles(self, weights: WeightFormat) -> list[Tile]:
        return [tile for tile in weights.tiles if tile.shared_bytes <= self.gpu.shared_bytes]

    def build(self, weights: WeightFormat) -> None:
        self._library.build(tile.program(self._dtype) for tile in self.tiles(weights))

    def candidates(self, weights: WeightFormat, rows: int) -> list[Tile]:
        """The likeliest to be fastest comes first."""
        tiles = self.tiles(weights)
        tallest = min(max(rows, 16), max(tile.m for tile in tiles))
        shortest = tallest if rows >= 1024 else tallest // 4
        return sorted((tile for tile in tiles if shortest <= tile.m <= tallest), key=lambda tile: -tile.m)

    def choose(self, product: Product, rows: int) -> Tile | None:
        index, tuned = tuned_index(rows), self.tuned.get(product.kind, Tuned())
        if rows in tuned.cublas_rows:
            return CUBLAS
        return tuned.tiles[index] if index < len(tuned.tiles) else self.candidates(product.format, TUNED_ROWS[index])[0]

    def multiply(self, product: Product, operands: Operands) -> Tensor:
        """Experts are not tuned: their tile is the first that holds an expert's share of the rows."""
        if product.inputs % 8 or operands.x.shape[1] // operands.heads % 8:
            raise KernelError(
                f"a matrix has {operands.x.shape[1] // operands.heads} inputs, and the kernel needs a multiple of 8"
            )
        if self.observer:
            self.observer(product, operands)
        rows = ceil_div(len(operands.out), operands.routed.experts if operands.routed else 1)
        return self.run(self.choose(product, rows), product, operands) if rows else operands.out

    def run(self, tile: Tile | None, product: Product, operands: Operands) -> Tensor:
        if tile is CUBLAS:
            return self._cublas(product, operands)
        x, out, picked, column, routed, heads = operands
        tiles, picked = routed.sort(tile.m) if routed else (None, picked)
        row_tiles = ceil_div(len(out), tile.m) if tiles is None else len(tiles)
        self._library.get(tile.program(self._dtype), "linear", tile.shared_bytes)(
            (row_tiles * ceil_div(product.outputs, tile.n // 2 if product.gated else tile.n), heads),
            tile.threads,
            x=x,
            picked=picked,
            weights=product.weights,
            scales=product.scales,
            tiles=tiles,
            places=product.places,
            experts=0 if product.places is None else len(product.places),
            pairs_in_a_row=len(out) // len(x) if routed else 1,
            row_tiles=row_tiles,
            rows=len(out),
            inputs=product.inputs,
            x_stride=x.shape[1] // heads,
            bias_stride=routed.bias_stride if routed else 0,
            **_output(out, product, product.outputs, column, heads),
        )
        return out

    def new_output(self, product: Product, rows: int) -> Tensor:
        dtype = torch.float32 if product.to_float else self.element
        return product.weights.new_empty((rows, product.outputs), dtype=dtype)

    def expand(self, product: Product) -> Tensor:
        """Its matrix as elements."""
        if not (code := product.format.code):
            return product.weights.view(product.rows, product.inputs)
        out = product.weights.new_empty((product.rows, product.inputs), dtype=self.element)
        eighths, group = out.numel() // 8, product.format.group
        self._library.get(expand_program(self._dtype, code), "expand")(
            ceil_div(eighths, _THREADS),
            _THREADS,
            out=out,
            codes=product.weights,
            scales=product.scales,
            eighths=eighths,
            group=group,
            groups=product.inputs // group,
        )
        return out

    def finish(self, sums: Tensor, out: Tensor, product: Product, column: int = 0) -> Tensor:
        """Add the bias, gate and round, as the linear kernel does."""
        outputs, are_floats = sums.shape[1] // (1 + product.gated), sums.dtype is torch.float32
        if outputs % 4:
            raise KernelError(f"a gated matrix's width is {outputs}, and the kernel needs a multiple of 4")
        self._library.get(self._rowwise, "finish_product")(
            (len(out), ceil_div(outputs, 4 * _THREADS)),
            _THREADS,
            products=None if are_floats else sums,
            float_products=sums if are_floats else None,
            factors=product.factors,
            factor_stride=0 if product.factors is None else product.factors.shape[-1],
            **_output(out, product, outputs, column),
        )
        return out

    def _cublas(self, product: Product, operands: Operands) -> Tensor:
        x, out, picked, column, *_ = operands
        x, matrix = x if picked is None else x.index_select(0, picked), self.expand(product)
        are_final = product.bias is None and product.factors is None
        if are_final and not product.gated and out.shape[1] == product.rows:
            return self.gpu.multiply(x, matrix, out)
        sums = out.new_empty((len(out), product.rows), dtype=None if are_final else torch.float32)
        return self.finish(self.gpu.multiply(x, matrix, sums), out, product, column)


def _output(out: Tensor, product: Product, outputs: int, column: int, heads: int = 1) -> dict[str, object]:
    """What output.cuh takes."""
    is_float = out.dtype is torch.float32
    targets = {"out": None if is_float else out, "float_out": out if is_float else None}
    places = {"outputs": outputs, "stride": out.shape[1] // heads, "column": column}
    return targets | places | {"bias": product.bias, "gated": product.gated} | product.gating._asdict()
