"""The ops on composite matrices and on experts, as launches of our kernels."""

import functools

import torch
from torch import Tensor

from ....common.units import ceil_div
from ..composite import Composite, Router
from ..dtypes import DType
from ..gating import SILU, Gating
from ..reference.runner import TorchBatch
from ..reference.submatrices import Routes, TorchSubmatrix
from .launch import Library
from .linears import Linears, Operands, Product, Routed
from .programs import KernelError, program

_THREADS = 256
_SORTING_THREADS = 1024
_MOST_SORTED_BYTES = 32 << 10  # Two ints for each expert.


class MixedOps:
    def __init__(self, library: Library, linears: Linears, dtype: DType) -> None:
        self._library, self._linears, self._experts = library, linears, program("experts.cu", dtype)

    def mixed_linear(
        self, x: Tensor, matrix: Composite, bias: Tensor | None, routes: Routes | None = None, gating: Gating = SILU
    ) -> Tensor:
        rows, kind = routes.experts.numel() if routes else len(x), torch.float32 if matrix.to_float else None
        products = self.multiply(
            matrix, bias, Operands(x, x.new_empty((rows, matrix.width), dtype=kind)), routes, gating
        )
        return self.gate_halves(products, gating) if matrix.gates_later else products

    def gate_halves(self, halves: Tensor, gating: Gating) -> Tensor:
        out = halves.new_empty((len(halves), halves.shape[1] // 2))
        return self._linears.finish(halves, out, Product(halves, gated=True, gating=gating))

    def per_head_linear(self, x: Tensor, matrices: Composite, width: int) -> Tensor:
        ((form, stack),) = matrices.submatrices
        out = x.new_empty((len(x), form.stack * width))
        return self._linears.multiply(Product(stack.weights), Operands(x, out, heads=form.stack))

    def multiply(
        self, matrix: Composite, bias: Tensor | None, operands: Operands, routes: Routes | None, gating: Gating = SILU
    ) -> Tensor:
        routed = Routed(routes.router.experts, functools.partial(self._sorted, routes), matrix.rows) if routes else None
        for form, submatrix in matrix.submatrices:
            x = self._in_order(operands.x, submatrix, routes)
            product = Product.of(form, submatrix, bias, operands.out.dtype is torch.float32)._replace(gating=gating)
            self._linears.multiply(product, operands._replace(x=x, column=form.column, routed=routed))
        return operands.out

    def route(
        self, logits: Tensor, bias: Tensor | None, router: Router, batch: TorchBatch, scales: Tensor | None = None
    ) -> Routes:
        weights = logits.new_empty((len(logits), router.chosen))
        routes = Routes(torch.empty_like(weights, dtype=torch.int32), weights, router)
        self._library.get(self._experts, "route")(
            len(logits),
            32,
            experts=routes.experts,
            weights=weights,
            logits=logits,
            bias=bias,
            scales=scales,
            slots=batch.slots,
            count=router.experts,
            chosen=router.chosen,
            sigmoid=router.sigmoid,
            renormalizes=router.renormalizes,
            first_held=router.held.start,
            end_held=router.held.stop,
            groups=router.groups,
            chosen_groups=router.chosen_groups,
            scale=router.scale,
        )
        return routes

    def combine(self, x: Tensor, routes: Routes, shared: Tensor | None = None) -> Tensor:
        (tokens, chosen), width = routes.experts.shape, x.shape[1]
        if width % 4:
            raise KernelError(f"the hidden size is {width}, and the kernel needs a multiple of 4")
        out, grid = x.new_empty((tokens, width)), (tokens, ceil_div(width, 4 * _THREADS))
        self._library.get(self._experts, "combine")(
            grid,
            _THREADS,
            out=out,
            x=x,
            shared=shared,
            experts=routes.experts,
            weights=routes.weights,
            chosen=chosen,
            width=width,
        )
        return out

    def _in_order(self, x: Tensor, submatrix: TorchSubmatrix, routes: Routes | None) -> Tensor:
        if submatrix.order is None:
            return x
        rows = routes.experts.numel() if routes else len(x)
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
