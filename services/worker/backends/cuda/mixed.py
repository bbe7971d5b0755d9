"""The ops on composite matrices and on experts, as launches of our kernels."""

import torch
from torch import Tensor

from ....common.units import ceil_div
from ..composite import Composite, Router, SubmatrixForm
from ..dtypes import DType
from ..reference.runner import TorchBatch
from ..reference.submatrices import Routes, TorchSubmatrix
from .launch import Library
from .programs import FEW_ROWS, MIXED_THREADS, KernelError, MixedTile, mixed_tile, program

_THREADS = 256
_SORTING_THREADS = 1024
_MOST_SORTED_BYTES = 32 << 10  # Two ints for each expert.


class MixedOps:
    def __init__(self, library: Library, dtype: DType) -> None:
        self._library, self._dtype = library, dtype
        self._experts, self._rowwise = program("experts.cu", dtype), program("rowwise.cu", dtype)
        self.few_rows = FEW_ROWS  # Up to this many for a matrix, the small tile is used.

    def mixed_linear(self, x: Tensor, matrix: Composite, bias: Tensor | None, routes: Routes | None = None) -> Tensor:
        rows, kind = routes.experts.numel() if routes else len(x), torch.float32 if matrix.to_float else None
        products = self.multiply(x, matrix, bias, routes, x.new_empty((rows, matrix.width), dtype=kind))
        if not matrix.gates_later:
            return products
        out = x.new_empty((rows, width := _in_fours(matrix.rows // 2, "a gated matrix's width")))
        self._library.get(self._rowwise, "gate")(rows, _THREADS, out=out, x=products, width=width)
        return out

    def multiply(self, x: Tensor, matrix: Composite, bias: Tensor | None, routes: Routes | None, out: Tensor) -> Tensor:
        few = len(out) <= self.few_rows * (routes.router.experts if routes else 1)
        for form, submatrix in matrix.submatrices if len(out) else ():
            own, tile = (
                self._in_order(x, submatrix, routes, len(out)),
                mixed_tile(form.packing and form.packing.code, few),
            )
            if own.shape[1] % 8:
                raise KernelError(f"a matrix has {own.shape[1]} inputs, and the kernel needs a multiple of 8")
            self._launch(own, form, submatrix, tile, None if bias is None else bias[form.column :], routes, out)
        return out

    def route(self, logits: Tensor, bias: Tensor | None, router: Router, batch: TorchBatch) -> Routes:
        weights = logits.new_empty((len(logits), router.chosen))
        routes = Routes(torch.empty_like(weights, dtype=torch.int32), weights, router)
        self._library.get(self._experts, "route")(
            len(logits),
            32,
            experts=routes.experts,
            weights=weights,
            logits=logits,
            bias=bias,
            slots=batch.slots,
            count=router.experts,
            chosen=router.chosen,
            sigmoid=router.sigmoid,
            renormalizes=router.renormalizes,
            first_held=router.held.start,
            end_held=router.held.stop,
        )
        return routes

    def combine(self, x: Tensor, routes: Routes) -> Tensor:
        (tokens, chosen), width = routes.experts.shape, _in_fours(x.shape[1], "the hidden size")
        out, grid = x.new_empty((tokens, width)), (tokens, ceil_div(width, 4 * _THREADS))
        self._library.get(self._experts, "combine")(
            grid, _THREADS, out=out, x=x, experts=routes.experts, weights=routes.weights, chosen=chosen, width=width
        )
        return out

    def _in_order(self, x: Tensor, submatrix: TorchSubmatrix, routes: Routes | None, rows: int) -> Tensor:
        if submatrix.order is None:
            return x
        out = x.new_empty((rows, submatrix.order.shape[1]))
        self._library.get(self._experts, "reorder")(
            rows,
            _THREADS,
            out=out,
            x=x,
            orders=submatrix.order,
            experts=routes.experts if routes else None,
            places=submatrix.places,
            place_count=len(submatrix.places),
            pairs_in_a_row=rows // len(x),
            inputs=x.shape[1],
            width=out.shape[1],
        )
        return out

    def _launch(
        self,
        x: Tensor,
        form: SubmatrixForm,
        submatrix: TorchSubmatrix,
        tile: MixedTile,
        bias: Tensor | None,
        routes: Routes | None,
        out: Tensor,
    ) -> None:
        tiles, pairs = self._sorted(routes, tile.m) if routes else (None, None)
        down, to_float = ceil_div(len(out), tile.m) if tiles is None else len(tiles), out.dtype is torch.float32
        self._library.get(tile.program(self._dtype), "mixed_linear", tile.shared_bytes)(
            down * ceil_div(form.outputs, tile.n // 2 if form.gated else tile.n),
            MIXED_THREADS,
            out=None if to_float else out,
            float_out=out if to_float else None,
            x=x,
            weights=submatrix.weights.view(torch.int32),
            scales=submatrix.scales,
            bias=bias,
            tiles=tiles,
            pairs=pairs,
            places=submatrix.places,
            experts=len(submatrix.places),
            pairs_in_a_row=len(out) // len(x),
            rows=len(out),
            outputs=form.outputs,
            inputs=x.shape[1],
            group=form.packing.group if form.packing else 1,
            gated=form.gated,
            stride=out.shape[1],
            column=form.column,
        )

    def _sorted(self, routes: Routes, tile_rows: int) -> tuple[Tensor, Tensor]:
        """The host cannot know how the pairs fall, so it launches as many tiles as they could need."""
        if tile_rows not in routes.tiles:
            experts, size = routes.experts, routes.experts.numel()
            most = min(size, len(routes.router.held) + size // tile_rows)
            tiles, pairs = routes.tiles[tile_rows] = experts.new_empty((most, 3)), experts.new_empty(size)
            self._library.get(self._experts, "sort_pairs", _MOST_SORTED_BYTES)(
                1,
                _SORTING_THREADS,
                pairs=pairs,
                tiles=tiles,
                experts=experts,
                size=size,
                count=routes.router.experts,
                tile_bits=tile_rows.bit_length() - 1,
                most_tiles=most,
            )
        return routes.tiles[tile_rows]


def _in_fours(width: int, what: str) -> int:
    if width % 4:
        raise KernelError(f"{what} is {width}, and the kernel needs a multiple of 4")
    return width
