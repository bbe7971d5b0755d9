"""Every program that the back end may compile: a source file, with the numbers that specialize it."""

import functools
import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import xxhash

from ....common.units import ceil_div, round_up
from ..composite import Code, Packing
from ..dtypes import BFLOAT16, DType

KERNELS = Path(__file__).parent / "kernels"
# Attention's borders, which softmax.cuh describes. Changing either changes the bits of answers.
SEGMENT, SPAN = 256, 2048
REDUCE_BYTES = 256  # kReduceBytes.
PEER_BLOCKS, MOST_PEERS = 32, 8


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


class WeightFormat(NamedTuple):
    """By default, plain elements."""

    code: Code | None = None
    group: int = 0

    @classmethod
    def of(cls, packing: Packing | None) -> "WeightFormat":
        return cls(packing.code, packing.group) if packing else cls()

    @property
    def defines(self) -> dict[str, int]:
        return {"BITS": self.code.bits if self.code else 16, "FLOATS": int(self.code in (Code.FLOAT4, Code.FLOAT8))}

    def row_bytes(self, columns: int) -> int:
        """In shared memory, with padding and scales."""
        if self.code is None:
            return 2 * columns
        served = self.group * (4 if self.code is Code.FLOAT4 else 1)  # By one word of scales.
        return columns * self.code.bits // 8 + 16 + 4 * columns // math.gcd(columns, served)

    @property
    def tiles(self) -> list["Tile"]:
        return [tile._replace(format=self) for tile in (PACKED_TILES if self.code else TILES)]


class Tile(NamedTuple):
    """A shape of the linear kernel, as linear.cu describes it. All give the same bits."""

    m: int
    n: int
    k: int
    warps_m: int
    warps_n: int
    stages: int
    format: WeightFormat = WeightFormat()

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n

    @property
    def shared_bytes(self) -> int:
        stage = self.m * self.k * 2 + self.n * self.format.row_bytes(self.k)
        return max(self.stages * stage, self.m * (self.n + 8) * 4)

    @functools.cache  # noqa: B019
    def program(self, dtype: DType) -> Program:
        sizes = dict(zip(("TILE_M", "TILE_N", "TILE_K", "WARPS_M", "WARPS_N", "STAGES"), self[:-1], strict=True))
        return program("linear.cu", dtype, **sizes, **self.format.defines, GROUP=self.format.group)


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
# For quantized weights, each warp takes all of a tile's rows, so that no code is converted twice.
PACKED_TILES = (
    Tile(16, 64, 256, 1, 4, 3),
    Tile(16, 32, 256, 1, 2, 5),
    Tile(32, 32, 128, 1, 2, 6),
    Tile(64, 64, 128, 1, 4, 3),
    Tile(128, 128, 64, 1, 4, 3),
)


class HeadShape(NamedTuple):
    key: int
    value: int
    value_stride: int  # The width of a row of values in the cache. If they are part of the keys, it is the keys'.
    is_fp8: bool = False
    has_mrope: bool = False
    sees_whole_images: bool = False

    @property
    def bands(self) -> int:
        return ceil_div(self.value, 128)

    @property
    def part_width(self) -> int:
        return self.value // self.bands + 4


class AttentionShape(NamedTuple):
    """A shape of the attention kernel. All give the same bits."""

    head: HeadShape
    warps: int

    @property
    def rows(self) -> int:
        return 16 * self.warps

    @property
    def stages(self) -> int:
        return 3 if self.warps == 1 and not self.head.is_fp8 else 4

    @property
    def shared_bytes(self) -> int:
        slab = 64 if max(self.head.key, self.head.value) <= 64 else 128
        slabs = 3 if self.warps == 1 else 4  # An FP8 cache's stages take two, and its widened elements the others.
        return slabs * 64 * slab * 2 + self.rows * (2 * self.head.key + 16) + 8

    @functools.cache  # noqa: B019
    def program(self, dtype: DType) -> Program:
        names = "KEY_SIZE", "VALUE_SIZE", "VALUE_STRIDE", "FLOAT8_CACHE", "MROPE", "WHOLE_IMAGES"
        sizes = dict(zip(names, map(int, self.head), strict=True))
        return program("attention.cu", dtype, **sizes, WARPS=self.warps, STAGES=self.stages, SEGMENT=SEGMENT, SPAN=SPAN)


@functools.cache
def attention_shapes(head: HeadShape, shared_bytes: int) -> tuple[AttentionShape, AttentionShape]:
    """The narrow one, for a few tokens of each sequence, and the widest that fits the card, for prompts."""
    if head.key % 16 or head.value % (16 * head.bands):
        raise KernelError(f"the head size is {head.key}, and the kernel needs a multiple of {16 * head.bands}")
    wide = [AttentionShape(head, warps) for warps in (8, 4, 2)]
    fitting = [shape for shape in wide if shape.shared_bytes <= shared_bytes]
    return AttentionShape(head, 1), fitting[0] if fitting else AttentionShape(head, 1)


def encoder_attention_program(dtype: DType, head_size: int) -> Program:
    return program("encoder_attention.cu", dtype, VALUE_SIZE=round_up(head_size, 16), SEGMENT=SEGMENT, SPAN=SPAN)


def expand_program(dtype: DType, code: Code) -> Program:
    return program("expand.cu", dtype, **WeightFormat(code).defines)


def store_program(dtype: DType, is_fp8: bool, has_mrope: bool = False) -> Program:
    return program("store.cu", dtype, FLOAT8_CACHE=int(is_fp8), MROPE=int(has_mrope))


def recurrence_program(dtype: DType, key_size: int) -> Program:
    return program("recurrence.cu", dtype, KEY_SIZE=key_size)


def peer_sum_program(dtype: DType) -> Program:
    return program("peer_sum.cu", dtype, BLOCKS=PEER_BLOCKS, MOST_RANKS=MOST_PEERS)


@functools.cache
def sources() -> dict[str, str]:
    """Each file that a program may be or include, by name."""
    return {
        path.name: path.read_text() for path in [*sorted(KERNELS.glob("*.cu*")), KERNELS.parents[1] / "slot_table.h"]
    }


def sources_digest() -> str:
    """Comments and layout change no bit."""
    code = [re.sub(r"//.*", "", text).split() for text in sources().values()]
    return xxhash.xxh3_64_hexdigest(json.dumps([code, SEGMENT, SPAN]).encode())
