"""The internal layout of 4-bit floats, which MXFP4 and NVFP4 both become.

A weight is its e2m1 code, times its group's scale, times its row's factor. A row's first word is that factor, as a
float32, and the others hold a byte for each group. The byte has five bits of exponent e and three of mantissa m, and
means 2^(e - 29) * (1 + m / 8). A code times such a scale is exact in float16 and in bfloat16.
"""

import numpy as np
from numpy.typing import NDArray

VALUES = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)], np.float32)
EXPONENT_BIAS = 29
_HIGHEST, _LOWEST = 30, 6  # Of e. A row's largest scale gets the highest, and below the lowest, float16 would round.
_LEAST_TOP = 64  # A float32's exponent field. It keeps the factor of a row of zeros from being subnormal.


def encode_scales(
    codes: NDArray[np.uint8], scales: NDArray[np.float32], factor: float
) -> tuple[NDArray[np.uint8], NDArray[np.int32]]:
    """`scales` have at most four significant bits. Return the codes, and the words.

    A group whose scale is under 2^-24 of its row's largest becomes zeros. A float32 sum could not show it.
    """
    leading = np.ascontiguousarray(scales).view(np.int32) >> 20
    top = np.maximum(leading.max(axis=1, keepdims=True) >> 3, _LEAST_TOP)
    held = leading - 8 * (top - _HIGHEST)
    if (vanishes := held < 8 * _LOWEST).any():
        codes = (codes.reshape(*held.shape, -1) * ~vanishes[..., None]).reshape(codes.shape)
    octets = np.pad(held.clip(8 * _LOWEST).astype(np.uint8), ((0, 0), (0, -held.shape[1] % 4)))
    factors = np.ldexp(np.float32(factor), top - 127 - (_HIGHEST - EXPONENT_BIAS))
    return codes, np.hstack([factors.view(np.int32), np.ascontiguousarray(octets).view(np.int32)])


def decode_scales(words: NDArray[np.int32], groups: int) -> NDArray[np.float32]:
    """With the rows' factors."""
    octets = np.ascontiguousarray(words[:, 1:]).view(np.uint8)[:, :groups].astype(np.int32)
    return ((octets << 20) + (127 - EXPONENT_BIAS << 23)).view(np.float32) * words[:, :1].view(np.float32)
