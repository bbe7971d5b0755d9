"""SmolVLM: the image is stretched over a grid of squares, and an overview follows them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from PIL.Image import Image as Picture
from PIL.Image import Resampling

from ...common.units import round_up
from ...protocol.image_pb2 import Slice
from .family import Family, Size, tiles, whole
from .options import Options

_AROUND = "<fake_token_around_image>"
_LONGEST_EDGE = 4096


@dataclass(frozen=True)
class Idefics3(Family):
    placeholder = in_template = "<image>"
    only_parts = True
    longest_edge: int
    square: int  # A slice's side.
    splits: bool
    resample: Resampling
    tokens: int  # For each slice.

    def words(self, size: Size, index: int) -> list[str]:
        words, own = [], [self.placeholder] * self.tokens
        columns, rows = (edge // self.square for edge in self._stretched(self._scaled(size)))
        if rows * columns > 1:
            for row in range(1, rows + 1):
                for column in range(1, columns + 1):
                    words += [_AROUND, f"<row_{row}_col_{column}>", *own]
                words.append("\n")
            words.append("\n")
        return [*words, _AROUND, "<global-img>", *own, _AROUND]

    def slices(self, picture: Picture) -> Iterator[Slice]:
        scaled, square = self._scaled(Size(*picture.size)), Size(self.square, self.square)
        picture = picture.resize(scaled, self.resample).resize(self._stretched(scaled), self.resample)
        if picture.size != square:
            yield from tiles(picture, square)
        yield whole(picture.resize(square, self.resample))

    def _scaled(self, size: Size) -> Size:
        return _with_long_edge(size, self.longest_edge, multiple=2)

    def _stretched(self, size: Size) -> Size:
        if not self.splits:
            return Size(self.square, self.square)
        width, height = _with_long_edge(size, round_up(max(size), self.square), multiple=1)
        return Size(round_up(width, self.square), round_up(height, self.square))


def _with_long_edge(size: Size, edge: int, multiple: int) -> Size:
    """This matches the publisher's arithmetic exactly, rounding included."""
    ratio, is_wide = size.width / size.height, size.width >= size.height
    short = max(1, round_up(int(edge / ratio if is_wide else edge * ratio), multiple))
    return Size(edge, short) if is_wide else Size(short, edge)


def load(options: Options, tokenizer: Any) -> Family:
    options.read_files()
    patch, merged = options.of_model("vision_config.patch_size", 32), options.of_model("scale_factor", 2)
    largest = options.of_model("vision_config.image_size", 224)
    square = options.edge("max_image_size", min(364, largest), patch * merged, largest)
    if square // patch % merged:
        raise options.wrong("max_image_size", f"it must be a multiple of {patch * merged}")
    return Idefics3(
        mean=options.colour("image_mean", (0.5,) * 3),
        deviation=options.deviation("image_std", (0.5,) * 3),
        longest_edge=options.edge("size", 4 * 364, 2, _LONGEST_EDGE),
        square=square,
        splits=options.switch("do_image_splitting", True),
        resample=Resampling(options.count("resample", Resampling.LANCZOS.value, 0, 5)),
        tokens=(square // patch // merged) ** 2,
    )
