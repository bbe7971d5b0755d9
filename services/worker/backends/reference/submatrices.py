"""Composite matrices on torch's tensors, which the CUDA kernels read too, and their product in plain torch.

They differ from composite.py's layout in two ways, both for kernels/codes.cuh. Codes are interleaved within each 16
bytes. And with 16-bit activations, an integer code's zero and scale are two numbers of that type.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .. import float4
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
    code: Code | None = None
    scale_type: torch.dtype = torch.float32
    group: int = 0

    def write(self, place: int, first_row: int, rows: PackedRows) -> None:
        assert self.scales is not None and self.code
        codes, scales = (torch.from_numpy(each).to(self.weights.device) for each in (rows.codes, rows.scales))
        span = slice(first_row, first_row + len(codes))
        self.weights[place, span] = _interleave(codes, self.code.bits).view(torch.int32)
        self.scales[place, span] = self.held_scales(scales)
        if self.order is not None:
            self.order[place].copy_(torch.from_numpy(rows.order))

    def held_scales(self, words: Tensor) -> Tensor:
        """From composite.py's words."""
        if self.scale_type is torch.float32:
            return words
        zeros, scales = (words & 255) + self._zero_offset, (words & -256).view(torch.float32)
        return torch.stack([each.to(self.scale_type) for each in (zeros, scales)], dim=-1).view(torch.int32)[..., 0]

    def matrix(self, place: int, rows: slice | Tensor) -> Tensor:
        """Those rows' weights. Quantized ones come in float32, and 4-bit floats without their rows' factors."""
        if self.scales is None or not self.code:
            return self.weights[place, rows]
        codes = _deinterleave(self.weights[place, rows].view(torch.uint8), self.code.bits)
        if self.code is Code.FLOAT4:
            octets = self.scales[place, rows, 1:].contiguous().view(torch.uint8)[:, : codes.shape[1] // self.group]
            scales = ((octets.int() << 20) + (127 - float4.EXPONENT_BIAS << 23)).view(torch.float32)
            values = torch.from_numpy(float4.VALUES).to(codes.device)[codes.int()]
            return (values.view(*scales.shape, -1) * scales[..., None]).flatten(1)
        values, words = codes.float(), self.scales[place, rows, :, None]
        if self.code is Code.FLOAT8:  # By way of float16, which every device has.
            magnitudes = ((codes & 127).to(torch.int16) << 7).view(torch.float16).float()
            values = magnitudes * torch.where(codes < 128, 256, -256)
        zeros, scales = words & 255, (words & -256).view(torch.float32)
        if self.scale_type is not torch.float32:
            zeros, scales = words.view(self.scale_type).float().split(1, dim=-1)
            zeros = zeros - self._zero_offset
        return ((values.view(*words.shape[:2], -1) - zeros) * scales).flatten(1)

    def factors(self, place: int, rows: slice) -> Tensor | float:
        """What multiplies those rows' sums."""
        is_float4 = self.code is Code.FLOAT4
        return self.scales[place, rows, 0].view(torch.float32) if is_float4 and self.scales is not None else 1.0

    @property
    def _zero_offset(self) -> int:
        """What the kernels' conversion adds to a code."""
        return 1024 if self.scale_type is torch.float16 else 128 if self.code is Code.INT4 else -128


def new_torch_submatrix(
    form: SubmatrixForm, element: torch.dtype, activation_type: torch.dtype, place: torch.device
) -> TorchSubmatrix:
    def new(*shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.empty((form.stack, *shape), dtype=dtype, device=place)

    places = torch.from_numpy(form.places).to(place)
    if (packing := form.packing) is None:
        return TorchSubmatrix(new(form.rows, form.inputs, dtype=element), None, None, places)
    weights, scales = new(form.rows, packing.inputs * packing.code.bits // 32), new(form.rows, packing.scale_words)
    order = new(packing.inputs) if packing.reordered else None
    scale_type = torch.float32 if packing.code in (Code.FLOAT8, Code.FLOAT4) else activation_type
    return TorchSubmatrix(weights, scales, order, places, packing.code, scale_type, packing.group)


def _interleave(packed: Tensor, bits: int) -> Tensor:
    """Within 16 bytes, column 8i + 2t + e goes to word t, half e, place i."""
    codes = _unpack(packed, bits).view(len(packed), -1, 16 // bits, 8).transpose(2, 3).flatten(1)
    return codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4


def _deinterleave(packed: Tensor, bits: int) -> Tensor:
    """To a byte for each code."""
    return _unpack(packed, bits).view(len(packed), -1, 8, 16 // bits).transpose(2, 3).flatten(1)


def _unpack(packed: Tensor, bits: int) -> Tensor:
    return packed if bits == 8 else torch.stack([packed & 15, packed >> 4], dim=2)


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
                    span = slice(first, first + step)
                    weights = submatrix.matrix(place, span).to(x.dtype)  # Rounded, as a tensor core needs them.
                    sums = own @ weights.float().T * submatrix.factors(place, span)
                    y[rows, form.column + first : form.column + first + len(weights)] = sums
    return y
