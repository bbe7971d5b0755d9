"""MiniCPM-V 2.6: an overview, then the slices of the grid that is nearest to the image's shape."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image as Picture
from PIL.Image import Resampling

from ...protocol.image_pb2 import Slice
from .family import Family, Size, tiles, whole
from .options import Options

_MOST_SLICES = 64


@dataclass(frozen=True)
class MiniCpmv(Family):
    placeholder, in_template = "<unk>", "(<image>./</image>)"
    most_slices: int
    resolution: int  # A slice has about as many pixels as a square of this side.
    patch: int
    numbers_images: bool
    tokens: int  # For each slice.

    def words(self, size: Size, index: int) -> list[str]:
        own = [self.placeholder] * self.tokens
        words = [f"<image_id>{index}</image_id>"] * self.numbers_images + ["<image>", *own, "</image>"]
        if grid := self.grid(size):
            words += ([*["<slice>", *own, "</slice>"] * grid.width, "\n"] * grid.height)[:-1]
        return words

    def slices(self, picture: Picture) -> Iterator[Slice]:
        yield whole(picture.resize(self._fitted(*picture.size), Resampling.BICUBIC))
        if grid := self.grid(Size(*picture.size)):
            one = self._fitted(max(1, round(picture.width / grid.width)), max(1, round(picture.height / grid.height)))
            yield from tiles(
                picture.resize((one.width * grid.width, one.height * grid.height), Resampling.BICUBIC), one
            )

    def grid(self, size: Size) -> Size | None:
        """The grid's size in slices, or None if the overview is enough."""
        ideal = min(math.ceil(size.width * size.height / self.resolution**2), self.most_slices)
        if ideal == 1:
            return None
        counts = range(max(2, ideal - 1), min(ideal + 1, self.most_slices) + 1)
        grids = (Size(wide, count // wide) for count in counts for wide in range(1, count + 1) if count % wide == 0)
        shape = math.log(size.width / size.height)
        return min(grids, key=lambda grid: abs(shape - math.log(grid.width / grid.height)))

    def _fitted(self, width: int, height: int) -> Size:
        ratio = width / height
        height = int(self.resolution / math.sqrt(ratio))
        return Size(*(max(1, round(edge / self.patch)) * self.patch for edge in (int(height * ratio), height)))


def load(options: Options, tokenizer: Any) -> Family:
    options.read_files()
    patch = options.of_model("vision_config.patch_size", 16)
    # A thin image's edges are rounded up to whole patches, which must still be few enough for the tower.
    largest = options.of_model("vision_config.image_size", 224) * 7 // 10
    return MiniCpmv(
        mean=options.colour("norm_mean", (0.5,) * 3),
        deviation=options.deviation("norm_std", (0.5,) * 3),
        most_slices=options.count(
            "max_slice_nums", options.of_model("slice_config.max_slice_nums", 9), 1, _MOST_SLICES
        ),
        resolution=options.count("scale_resolution", options.of_model("image_size", 448), patch, largest),
        patch=patch,
        numbers_images=options.switch("use_image_id", options.of_model("use_image_id", True)),
        tokens=options.of_model("query_num", 64),
    )
