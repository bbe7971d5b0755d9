"""Every program that the back end may compile: a source file, with the numbers that specialize it."""

import functools
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import xxhash

from ...cache.spec import BLOCK_SIZE
from ..composite import Code
from ..dtypes import BFLOAT16, DType

KERNELS = Path(__file__).parent / "kernels"
HEAD_SIZES = (64, 128)
SEGMENT = 256  # Attention's softmax starts afresh at multiples of this. Changing it changes the bits of every answer.
REDUCE_BYTES = 256  # kReduceBytes.
MIXED_THREADS = 128
FEW_ROWS = 32


class KernelError(Exception):
    """A kernel cannot serve. The message says why, in a few words."""


@dataclass(frozen=True)
class Program:
    filename: str
    defines: tuple[tuple[str, int], ...]

    @property
    def flags(self) -> list[str]:
        return [f"-D{name}={value}" for name, value in self.defines]


def program(filename: str, dtype: DType, **defines: int) -> Program:
    return Program(filename, (("BFLOAT16", int(dtype is BFLOAT16)), *defines.items()))


class Tile(NamedTuple):
    """A shape of the linear kernel, as linear.cu describes it. All give the same bits."""

    m: int
    n: int
    k: int
    warps_m: int
    warps_n: int
    stages: int

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n

    @property
    def shared_bytes(self) -> int:
        return max(self.stages * (self.m + self.n) * self.k * 2, self.m * (self.n + 8) * 4)

    def program(self, dtype: DType) -> Program:
        names = ("TILE_M", "TILE_N", "TILE_K", "WARPS_M", "WARPS_N", "STAGES")
        return program("linear.cu", dtype, **dict(zip(names, self, strict=True)))


# A few rows are bound by memory: their tiles are narrow, so that every multiprocessor has some, and deep, so that each
# keeps tens of kilobytes on the way. Many rows are bound by the tensor cores: their tiles give a warp 64 by 64 sums.
TILES = (
    Tile(16, 32, 128, 1, 4, 8),
    Tile(16, 32, 256, 1, 4, 4),
    Tile(16, 16, 256, 1, 2, 4),
    Tile(16, 64, 128, 1, 4, 3),
    Tile(32, 32, 128, 2, 2, 6),
    Tile(32, 64, 128, 2, 2, 4),
    Tile(64, 32, 128, 4, 1, 4),
    Tile(64, 64, 128, 2, 2, 3),
    Tile(64, 128, 64, 2, 2, 4),
    Tile(128, 128, 64, 2, 2, 3),
    Tile(128, 64, 64, 2, 2, 4),
    Tile(128, 256, 64, 2, 4, 3),
)


class AttentionShape(NamedTuple):
    """A shape of the attention kernel. Both give the same bits."""

    warps: int
    tokens: int  # The most in one item.
    stages: int = 3

    def shared_bytes(self, head_size: int) -> int:
        return self.stages * 4 * BLOCK_SIZE * head_size * 2

    def program(self, dtype: DType, head_size: int) -> Program:
        return program(
            "attention.cu", dtype, HEAD_SIZE=head_size, WARPS=self.warps, STAGES=self.stages, SEGMENT=SEGMENT
        )


NARROW, WIDE = AttentionShape(warps=1, tokens=1), AttentionShape(warps=4, tokens=64)


class MixedTile(NamedTuple):
    """A shape of the kernel for composite matrices. All of one code give the same bits."""

    code: Code | None
    m: int
    n: int

    @property
    def shared_bytes(self) -> int:
        return MIXED_THREADS // 32 * self.m * (self.n + 8) * 4

    def program(self, dtype: DType) -> Program:
        bits, is_float = self.code.bits if self.code else 16, int(self.code is Code.FLOAT8)
        return program("mixed.cu", dtype, BITS=bits, FLOAT8=is_float, TILE_M=self.m, TILE_N=self.n)


def mixed_tile(code: Code | None, few_rows: bool) -> MixedTile:
    """Plain elements take more registers than codes do."""
    return MixedTile(code, 16, 16) if few_rows else MixedTile(code, 32, 64 if code else 32)


def all_programs(dtype: DType) -> list[Program]:
    attention = [shape.program(dtype, size) for shape in (NARROW, WIDE) for size in HEAD_SIZES]
    mixed = [mixed_tile(code, few_rows) for code in (None, *Code) for few_rows in (True, False)]
    plain = [program(name, dtype) for name in ("rowwise.cu", "sampling.cu", "experts.cu")]
    return [*plain, *attention, *(tile.program(dtype) for tile in TILES), *(tile.program(dtype) for tile in mixed)]


@functools.cache
def sources() -> dict[str, str]:
    """Each file that a program may be or include, by name."""
    return {
        path.name: path.read_text() for path in [*sorted(KERNELS.glob("*.cu*")), KERNELS.parents[1] / "slot_table.h"]
    }


def sources_digest() -> str:
    """Comments and layout change no bit."""
    code = [re.sub(r"//.*", "", text).split() for text in sources().values()]
    return xxhash.xxh3_64_hexdigest(json.dumps([code, SEGMENT]).encode())
