"""Gemma 4: one slice in about the image's own shape, as large as a budget of tokens allows."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image as Picture
from PIL.Image import Resampling

from ...protocol.image_pb2 import Slice
from .family import Family, Size, whole
from .options import Options

_BUDGETS = (70, 140, 280, 560, 1120)  # Those that it was trained with.


@dataclass(frozen=True)
class Gemma4(Family):
    placeholder = in_template = "<|image|>"
    budget: int
    square: int  # The side of a token's pixels.
    resample: Resampling

    def words(self, size: Size, index: int) -> list[str]:
        return ["<|image>", *[self.placeholder] * math.prod(self._grid(size)), "<image|>"]

    def slices(self, picture: Picture) -> Iterator[Slice]:
        columns, rows = self._grid(Size(*picture.size))
        yield whole(picture.resize((columns * self.square, rows * self.square), self.resample))

    def _grid(self, size: Size) -> Size:
        """In tokens. This matches the publisher's arithmetic exactly, rounding included."""
        growth = math.sqrt(self.budget * self.square**2 / math.prod(size))
        grid = Size(*(math.floor(growth * edge / self.square) for edge in size))
        if min(grid):
            return grid
        length = min(max(size) // min(size), self.budget)
        return Size(length, 1) if grid.width else Size(1, length)


def load(options: Options, tokenizer: Any) -> Family | None:
    """Returns None for a model that was saved without its tower."""
    if not options.of_model("vision_config", {}):
        return None
    options.read_files(do_normalize=False)
    if (budget := options.count("max_soft_tokens", 280, 1, 1 << 16)) not in _BUDGETS:
        raise options.wrong("max_soft_tokens", f"it is {budget}, and must be one of {', '.join(map(str, _BUDGETS))}")
    patch, side = (
        options.of_model("vision_config.patch_size", 16),
        options.of_model("vision_config.pooling_kernel_size", 3),
    )
    resample = Resampling(options.count("resample", Resampling.BICUBIC.value, 0, 5))
    return Gemma4((0.0,) * 3, (1.0,) * 3, budget, patch * side, resample)
