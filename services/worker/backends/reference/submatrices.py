"""Composite matrices on torch's tensors, which the CUDA kernels read too, and their product in plain torch."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..composite import Code, Composite, PackedRows, Router, SubmatrixForm

_UNPACKED_AT_ONCE = 1 << 23  # Each weight takes some 13 bytes on the way.


@dataclass
class Routes:
    experts: Tensor  # [tokens, chosen], best first. -1 stands for one that another rank has.
    weights: Tensor
    router: Router
    tiles: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)  # The CUDA kernels' work, by its height.


class TorchSubmatrix(NamedTuple):
    """Each tensor's first dimension is the stack."""

    weights: Tensor  # Rows of elements, or of codes in 32-bit words.
    scales: Tensor | None
    order: Tensor | None
    places: Tensor

    def write(self, place: int, first_row: int, rows: PackedRows) -> None:
        assert self.scales is not None
        for target, values in ((self.weights, rows.codes), (self.scales, rows.scales)):
            target[place, first_row : first_row + len(values)].copy_(torch.from_numpy(values).view(torch.int32))
        if self.order is not None:
            self.order[place].copy_(torch.from_numpy(rows.order))


def new_torch_submatrix(form: SubmatrixForm, element: torch.dtype, place: torch.device) -> TorchSubmatrix:
    def new(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.empty((form.stack, *shape), dtype=dtype, device=place)

    places = torch.from_numpy(form.places).to(place)
    if (packing := form.packing) is None:
        return TorchSubmatrix(new(form.rows, form.inputs, dtype=element), None, None, places)
    weights, scales = (new(form.rows, packing.inputs // each) for each in (32 // packing.code.bits, packing.group))
    return TorchSubmatrix(weights, scales, new(packing.inputs) if packing.reordered else None, places)


def multiply(x: Tensor, matrix: Composite, routes: Routes | None) -> Tensor:
    """In float32, before any bias or gate."""
    if routes:
        x = x.repeat_interleave(routes.experts.numel() // len(x), dim=0)
    y = x.new_zeros((len(x), matrix.rows), dtype=torch.float32)
    in_use = set(routes.experts.unique().tolist()) if routes else {0}
    for form, submatrix in matrix.submatrices:
        for place, expert in enumerate(form.experts or (0,)):
            if expert in in_use:
                rows = routes.experts.flatten() == expert if routes else slice(None)
                own = x[rows]
                if submatrix.order is not None:
                    own = own[:, submatrix.order[place].clamp(min=0)].masked_fill(submatrix.order[place] < 0, 0)
                own, step = own.float(), max(1, _UNPACKED_AT_ONCE // own.shape[1])
                for first in range(0, form.rows, step):
                    # Rounded, as a tensor core needs them.
                    weights = _weights(form, submatrix, place, slice(first, first + step)).to(x.dtype)
                    y[rows, form.column + first : form.column + first + len(weights)] = own @ weights.float().T
    return y


def _weights(form: SubmatrixForm, submatrix: TorchSubmatrix, place: int, rows: slice) -> Tensor:
    if form.packing is None or submatrix.scales is None:
        return submatrix.weights[place, rows]
    codes, words = submatrix.weights[place, rows].view(torch.uint8), submatrix.scales[place, rows, :, None]
    if form.packing.code is Code.INT4:
        codes = torch.stack([codes & 15, codes >> 4], dim=2)
    values = codes.float()
    if form.packing.code is Code.FLOAT8:  # By way of float16, which every device has.
        values = ((codes & 127).to(torch.int16) << 7).view(torch.float16).float() * torch.where(codes < 128, 256, -256)
    grouped = values.view(len(words), -1, form.packing.group)
    return ((grouped - (words & 255)) * (words & -256).view(torch.float32)).flatten(1)
