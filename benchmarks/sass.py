"""Counts the instructions in the linear kernel's loop, from its SASS. It needs no GPU.

Run `.cache/cuda13/bin/python -m benchmarks.sass` after `make test-cuda`, which puts NVRTC and nvdisasm there.
"""

import re
import subprocess
import sysconfig
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from tokenyard.worker.backends.composite import Code
from tokenyard.worker.backends.cuda import compiler
from tokenyard.worker.backends.cuda.programs import Tile, WeightFormat
from tokenyard.worker.backends.dtypes import BFLOAT16, DType

FORMATS = [
    WeightFormat(),
    *(WeightFormat(code, group) for code in Code for group in (16 if code is Code.FLOAT4 else 128, 32)),
]


class Loop(NamedTuple):
    """What one thread runs for a slice."""

    tile: Tile
    instructions: int
    mmas: int

    @property
    def per_mma(self) -> float:
        return self.instructions / self.mmas

    @property
    def per_weight(self) -> float:
        return self.instructions / (self.tile.n // self.tile.warps_n * self.tile.k / 32)


def disassemble(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(cubin)
        nvdisasm = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin/nvdisasm")
        return subprocess.run([nvdisasm, "-c", file.name], capture_output=True, text=True, check=True).stdout


def loop_with_mmas(sass: str) -> list[str]:
    """The instructions from a label to the branch back to it."""
    instructions: list[str] = []
    labels: dict[str, int] = {}
    for label, instruction in re.findall(r"^(\.L\w+):|^\s+/\*[0-9a-f]+\*/\s+(.*);", sass, re.MULTILINE):
        if label:
            labels[label] = len(instructions)
            continue
        instructions.append(instruction)
        target = re.search(r"BRA.*\((\.L\w+)\)", instruction)
        if target and target[1] in labels and any("HMMA" in each for each in instructions[labels[target[1]] :]):
            return instructions[labels[target[1]] :]
    raise ValueError("the kernel has no loop with an mma in it")


def count_loop(tile: Tile, dtype: DType, architecture: str) -> Loop:
    loop = loop_with_mmas(disassemble(compiler.cached_cubin(tile.program(dtype), architecture)))
    return Loop(tile, len(loop), sum("HMMA" in each for each in loop))


def count_loops(formats: list[WeightFormat]) -> list[Loop]:
    """For sm_90 in bfloat16: every format's prefill tiles, and the decode tiles of 4-bit weights."""
    tiles = [
        tile for each in formats for tile in each.tiles if tile.m == 128 or (tile.m == 16 and each.code is Code.INT4)
    ]
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda tile: count_loop(tile, BFLOAT16, "sm_90"), tiles))


def main() -> None:
    print("| Weights | Group | Tile | Instructions for each mma | For each weight |\n|---|---|---|---|---|")
    for loop in count_loops(FORMATS):
        code, group = loop.tile.format
        cells = [code.value if code else "bfloat16", group or "", f"{loop.tile.m} × {loop.tile.n}"]
        print("|", *(f"{cell} |" for cell in cells), f"{loop.per_mma:.2f} | {loop.per_weight:.2f} |")


if __name__ == "__main__":
    main()
