"""How plain weights become codes, with no calibration data. reference/quantizing.py is the definition.

Each group of a row is quantized by itself, so the result does not depend on how rows or ranks divide the work. An
integer group tries a few scales around the one that just spans its weights, and keeps the one with the least squared
error. Large weights count for more there, since answers depend on them most.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .composite import SHORT_SCALE_BITS, SHORT_SCALE_RANGE, Code

LEAST_SCALE, LARGEST_SCALE = SHORT_SCALE_RANGE
LARGEST_FLOAT8 = 448


class Recipe(NamedTuple):
    code: Code
    group: int  # 0 for a whole row.
    scale_bits: int = 7  # Of a scale's mantissa. With no more than bfloat16's, a GPU holds it exactly too.
    factors: tuple[float, ...] = (1.0,) * 8  # The scales that are tried. The kernel takes eight.


class Quantized(NamedTuple):
    codes: NDArray[np.uint8]  # As in composite.py.
    scales: NDArray[np.float32]  # [rows, groups]. NaN where a weight is not finite.
    zeros: NDArray[np.uint8]


FP8 = Recipe(Code.FLOAT8, 0)
INT8 = Recipe(Code.INT8, 64, factors=tuple(0.996 + 0.005 * step for step in range(8)))
INT4 = Recipe(Code.INT4, 32, SHORT_SCALE_BITS, tuple(0.92 + 0.02 * step for step in range(8)))
