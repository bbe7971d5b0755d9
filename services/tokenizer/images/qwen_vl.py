"""Qwen2.5-VL, Qwen3-VL and Qwen3.5: one slice in about the image's own shape, with an area between two bounds."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image as Picture
from PIL.Image import Resampling

from ...common.requests.limits import MAX_IMAGE_TOKENS
from ...common.sources.image_processor import pixel_bounds
from ...protocol.image_pb2 import Slice
from .family import CLIP_DEVIATION, CLIP_MEAN, BadImage, Family, Size, whole
from .options import Options

_START, _END = "<|vision_start|>", "<|vision_end|>"
_MOST_RATIO = 200


@dataclass(frozen=True)
class QwenVl(Family):
    placeholder = "<|image_pad|>"
    in_template = f"{_START}{placeholder}{_END}"
    least_pixels: int
    most_pixels: int
    square: int  # The side of a token's pixels.
    resample: Resampling

    def words(self, size: Size, index: int) -> list[str]:
        if max(size) > _MOST_RATIO * min(size):
            raise BadImage(f"this model takes an aspect ratio of at most {_MOST_RATIO} to 1")
        if (tokens := math.prod(self._grid(size))) > MAX_IMAGE_TOKENS:
            raise BadImage(f"`min_pixels` makes it {tokens:,} tokens, and the limit is {MAX_IMAGE_TOKENS:,}")
        return [_START, *[self.placeholder] * tokens, _END]

    def columns(self, size: Size) -> int:
        return self._grid(size).width

    def slices(self, picture: Picture) -> Iterator[Slice]:
        columns, rows = self._grid(Size(*picture.size))
        yield whole(picture.resize((columns * self.square, rows * self.square), self.resample))

    def _grid(self, size: Size) -> Size:
        """In tokens. This matches the publisher's arithmetic exactly, rounding included."""
        nearest, area = Size(*(round(edge / self.square) for edge in size)), math.prod(size)
        if (pixels := math.prod(nearest) * self.square**2) > self.most_pixels:
            shrinking = math.sqrt(area / self.most_pixels)
            return Size(*(max(1, math.floor(edge / shrinking / self.square)) for edge in size))
        if pixels < self.least_pixels:
            growth = math.sqrt(self.least_pixels / area)
            return Size(*(math.ceil(edge * growth / self.square) for edge in size))
        return nearest


def load(options: Options, tokenizer: Any) -> Family:
    options.read_files()
    options.require_files_or("image_mean")
    patch = options.of_model("vision_config.patch_size", 14 if "2_5" in options.of_model("model_type", "") else 16)
    square = patch * options.of_model("vision_config.spatial_merge_size", 2)
    options.expand("size", pixel_bounds)
    largest = MAX_IMAGE_TOKENS * square**2
    return QwenVl(
        mean=options.colour("image_mean", CLIP_MEAN),
        deviation=options.deviation("image_std", CLIP_DEVIATION),
        least_pixels=options.count("min_pixels", 56 * 56, 1, largest),
        most_pixels=options.count("max_pixels", min(28 * 28 * 1280, largest), 1, largest),
        square=square,
        resample=Resampling(options.count("resample", Resampling.BICUBIC.value, 0, 5)),
    )
