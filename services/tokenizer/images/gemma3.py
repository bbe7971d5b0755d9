"""Gemma 3: the image is stretched over one square. With pan and scan, crops along a long image follow it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image as Picture
from PIL.Image import Resampling

from ...common.units import ceil_div
from ...protocol.image_pb2 import Slice
from .family import Family, Size, whole
from .options import Options


@dataclass(frozen=True)
class Gemma3(Family):
    placeholder, in_template = "<image_soft_token>", "<start_of_image>"
    square: int  # A slice's side.
    tokens: int  # For each slice.
    resample: Resampling
    most_crops: int  # 0 without pan and scan.
    least_crop: int  # In pixels, of its shorter edge.
    least_ratio: float  # Of an image that is cropped.

    def words(self, size: Size, index: int) -> list[str]:
        one = ["\n\n", self.in_template, *[self.placeholder] * self.tokens, "<end_of_image>", "\n\n"]
        if not (crops := len(self._crops(size))):
            return one
        introduction = ["Here is the original image ", *one, " and here are some crops to help you see better"]
        return introduction + [" ", *one] * crops

    def slices(self, picture: Picture) -> Iterator[Slice]:
        for part in (picture, *map(picture.crop, self._crops(Size(*picture.size)))):
            yield whole(part.resize((self.square, self.square), self.resample))

    def _crops(self, size: Size) -> list[tuple[int, int, int, int]]:
        """Their boxes. They are as near to squares as their least size and their greatest number allow."""
        short, long = sorted(size)
        if not self.most_crops or long / short < self.least_ratio:
            return []
        count = min(max(min(math.floor(long / short + 0.5), long // self.least_crop), 2), self.most_crops)
        if min(length := ceil_div(long, count), short) < self.least_crop:
            return []
        spans = [(start, min(start + length, long)) for start in range(0, long, length)]
        return [(start, 0, end, short) if size.width == long else (0, start, short, end) for start, end in spans]


def load(options: Options, tokenizer: Any) -> Family:
    options.read_files()
    most_crops = options.count("pan_and_scan_max_num_crops", 4, 1, 64)
    return Gemma3(
        mean=options.colour("image_mean", (0.5,) * 3),
        deviation=options.deviation("image_std", (0.5,) * 3),
        square=options.of_model("vision_config.image_size", 224),
        tokens=options.of_model("mm_tokens_per_image", 256),
        resample=Resampling(options.count("resample", Resampling.BILINEAR.value, 0, 5)),
        most_crops=most_crops if options.switch("do_pan_and_scan", False) else 0,
        least_crop=options.count("pan_and_scan_min_crop_size", 256, 1, 1 << 16),
        least_ratio=options.number("pan_and_scan_min_ratio_to_activate", 1.2, 1, 1000),
    )
