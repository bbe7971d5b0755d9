"""Matrices that are more than one plain block: quantized, stacked by expert, or made of parts in different formats.

Every quantized format becomes one layout. A weight is (code - zero) * scale, or an 8-bit float times the scale.
Codes lie along a row, two to a byte with the first in the low half if they have 4 bits. A group of a row's codes shares
one 32-bit word: the upper 24 bits of a float32 scale, and the zero in the lowest 8. The groups of 4-bit floats are too
small for a word each, and float4.py has their scales' layout.
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...common.units import ceil_div
from . import float4
from .dtypes import FLOAT32, DType, RawArray

SMALLEST_GROUP = 32
# A scale that fits in 12 bits, and so in 16 with a 4-bit zero: its mantissa's bits, and its least and largest value.
SHORT_SCALE_BITS, SHORT_SCALE_RANGE = 6, (2.0**-48, 2.0**15)


class Code(enum.Enum):
    INT4, INT8, FLOAT8, FLOAT4 = "int4", "int8", "fp8", "fp4"

    @property
    def bits(self) -> int:
        return 4 if self in (Code.INT4, Code.FLOAT4) else 8


class Packing(NamedTuple):
    code: Code
    group: int  # It divides `inputs`. A multiple of SMALLEST_GROUP, or for 4-bit floats, 16 or 32.
    inputs: int  # As held. A multiple of SMALLEST_GROUP.
    reordered: bool = False  # The held columns are the input's in an order of their own, with gaps.
    short_scales: bool = False  # Its scales fit in 12 bits, and the CPU kernels hold half a word for each group.

    @property
    def scale_words(self) -> int:
        """In a row."""
        groups = self.inputs // self.group
        return 1 + ceil_div(groups, 4) if self.code is Code.FLOAT4 else groups


class PackedRows(NamedTuple):
    codes: NDArray[np.uint8]
    scales: NDArray[np.int32]
    order: NDArray[np.int32] | None  # For each held column: the input's, or -1.


def scale_words(scales: NDArray[np.float32], zeros: NDArray[np.uint8] | int) -> NDArray[np.int32]:
    """A 16-bit scale is kept exactly, and a float32 one to 16 bits."""
    rounded = (np.ascontiguousarray(scales, np.float32).view(np.uint32) + 0x80) & np.uint32(0xFFFFFF00)
    return (rounded | zeros).astype(np.uint32).view(np.int32)


class SubmatrixForm(NamedTuple):
    """Rows that one kernel multiplies. With experts, it has that many rows for each."""

    rows: int
    inputs: int
    column: int  # Where its products go, among the whole matrix's.
    gated: bool  # It has all the gates and all that they gate, and its kernel applies them.
    packing: Packing | None
    experts: tuple[int, ...] = ()

    @property
    def stack(self) -> int:
        return len(self.experts) or 1

    @property
    def outputs(self) -> int:
        return self.rows // 2 if self.gated else self.rows

    def size(self, dtype: DType) -> int:
        if (packing := self.packing) is None:
            return self.stack * self.rows * self.inputs * dtype.size
        row = packing.inputs * packing.code.bits // 8 + (2 if packing.short_scales else 4) * packing.scale_words
        return self.stack * (self.rows * row + 4 * packing.inputs * packing.reordered)

    @property
    def places(self) -> NDArray[np.int32]:
        """For each expert up to its last, the place in the stack, or -1."""
        places = np.full(max(self.experts, default=-1) + 1, -1, np.int32)
        places[list(self.experts)] = np.arange(len(self.experts))
        return places


def random_rows(form: SubmatrixForm, count: int, rng: np.random.Generator) -> RawArray | PackedRows:
    """So that a product is about as large as its input."""
    if (packing := form.packing) is None:
        values = rng.standard_normal((count, form.inputs), np.float32) / np.float32(form.inputs**0.5)
        return RawArray(values.view(np.int32), FLOAT32)
    code, groups = packing.code, (count, packing.inputs // packing.group)
    order = rng.permutation(packing.inputs).astype(np.int32)
    order[order >= form.inputs] = -1
    codes = rng.integers(0, 256, (count, packing.inputs * code.bits // 8), np.uint8)
    if code is Code.FLOAT4:
        codes, words = float4.encode_scales(
            codes, rng.integers(4, 13, groups).astype(np.float32), form.inputs**-0.5 / 24
        )
    else:
        spread, zero = (100, 0) if code is Code.FLOAT8 else (2**code.bits / 12**0.5, 2 ** (code.bits - 1))
        scales = rng.uniform(0.5, 1.5, groups).astype(np.float32) / np.float32(spread * form.inputs**0.5)
        words = scale_words(scales, (zero - rng.integers(0, 1 + bool(zero), groups)).astype(np.uint8))
    return PackedRows(codes, words, order if packing.reordered else None)


@dataclass(frozen=True, eq=False)
class Composite:
    """Its submatrices come in the order of their columns. The second of each pair is the back end's own."""

    submatrices: tuple[tuple[SubmatrixForm, Any], ...]
    rows: int
    gated: bool = False
    to_float: bool = False  # Its products stay float32.

    @property
    def gates_later(self) -> bool:
        return self.gated and not self.submatrices[0][0].gated

    def ungated(self, own: Callable[[Any], Any]) -> "Composite":
        """`own` does the same to the back end's submatrices."""
        plain = tuple((form._replace(gated=False), own(submatrix)) for form, submatrix in self.submatrices)
        return Composite(plain, self.rows)

    @property
    def width(self) -> int:
        """Of what its submatrices write."""
        return self.rows // 2 if self.submatrices[0][0].gated else self.rows


class Router(NamedTuple):
    """How a token's experts are chosen: those with the highest scores, and of equals the first."""

    experts: int
    chosen: int
    sigmoid: bool  # Or else a softmax.
    renormalizes: bool  # The chosen experts' weights add up to 1.
    held: range  # This rank's experts.
    # The experts form this many equal groups. A token's come from the `chosen_groups` whose best two score highest.
    groups: int = 1
    chosen_groups: int = 1
    scale: float = 1.0  # Of the weights, after they are renormalized.


class WideNorm(NamedTuple):
    """An RMS norm over all query heads, and one over all key heads, of which this rank may have only some."""

    weight: Any  # For this rank's queries, and then its keys.
    queries: int  # In columns, as are the next two.
    keys: int
    first_counted: int  # Another rank also has the keys before this column, and counts them.
    all_queries: int
    all_keys: int
    eps: float
