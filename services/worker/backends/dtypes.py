"""The types that weights come in. numpy has no bfloat16, so values travel as bits with a label."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class DType:
    name: str  # As in --dtype, and in torch.
    code: str  # As in safetensors.
    size: int

    @property
    def bits(self) -> str:
        """The numpy type that carries it."""
        return f"<i{self.size}"

    def __reduce__(self) -> str:
        """Types are compared by identity, so a rank must unpickle this module's own object, and not a copy."""
        return self.name.upper()


FLOAT32, FLOAT16, BFLOAT16 = DType("float32", "F32", 4), DType("float16", "F16", 2), DType("bfloat16", "BF16", 2)
DTYPES = {dtype.name: dtype for dtype in (FLOAT32, FLOAT16, BFLOAT16)}


@dataclass(frozen=True)
class RawArray:
    bits: NDArray[Any]  # Contiguous.
    dtype: DType

    @classmethod
    def of(cls, values: NDArray[Any], dtype: DType) -> "RawArray":
        """Rounded to the nearest. What is too large becomes infinite."""
        with np.errstate(over="ignore"):
            own = np.ascontiguousarray(values, np.float16 if dtype is FLOAT16 else np.float32)
        if dtype is BFLOAT16:
            words = own.view(np.uint32)
            own = ((words + 0x7FFF + (words >> 16 & 1)) >> 16).astype(np.uint16)
        return cls(own.view(dtype.bits), dtype)

    def to_float32(self) -> NDArray[np.float32]:
        if self.dtype is BFLOAT16:
            return (self.bits.astype(np.int32) << 16).view(np.float32)
        return self.bits.view(self.dtype.name).astype(np.float32)


def rounded(value: float, dtype: DType) -> float:
    """To the nearest number of that type, for one within its range."""
    mantissa, exponent = math.frexp(value)
    bits = {FLOAT32: 24, FLOAT16: 11, BFLOAT16: 8}[dtype]
    return math.ldexp(round(mantissa * 2**bits), exponent - bits)
