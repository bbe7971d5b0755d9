"""Pixtral: one slice in the image's own shape, and a token for each patch.

transformers and Mistral resize differently. We resize as the tokenizer's own library would.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image as Picture
from PIL.Image import Resampling

from ...common.units import round_up
from ...protocol.image_pb2 import Slice
from .family import CLIP_DEVIATION, CLIP_MEAN, Family, Size, whole, wrong_tokenizer
from .options import Options

_BREAK, _END = "[IMG_BREAK]", "[IMG_END]"
_FINE_STEPS = 64  # As in image.proto.


@dataclass(frozen=True)
class Pixtral(Family):
    placeholder = in_template = "[IMG]"
    longest_edge: int
    patch: int
    resample: Resampling = Resampling.BICUBIC

    def words(self, size: Size, index: int) -> list[str]:
        columns, rows = (edge // self.patch for edge in self._fitted(size))
        return [*([*[self.placeholder] * columns, _BREAK] * rows)[:-1], _END]

    def slices(self, picture: Picture) -> Iterator[Slice]:
        yield whole(picture.resize(self._fitted(Size(*picture.size)), self.resample))

    def _fitted(self, size: Size) -> Size:
        ratio = max(1, max(size) / self.longest_edge)
        return Size(*(round_up(max(1, self._whole_pixels(edge / ratio)), self.patch) for edge in size))

    def _whole_pixels(self, edge: float) -> int:
        return math.floor(edge)


class MistralPixtral(Pixtral):
    def slices(self, picture: Picture) -> Iterator[Slice]:
        if (size := self._fitted(Size(*picture.size))) == picture.size:
            yield whole(picture)
            return
        values = _cubic(_cubic(np.asarray(picture), size.height, axis=0), size.width, axis=1)
        steps = np.rint(values * _FINE_STEPS).astype("<i2")
        yield Slice(height=size.height, width=size.width, pixels=steps.tobytes(), fine=True)

    def find_ids(self, tokenizer: Any) -> dict[str, int]:
        """This also makes mistral-common write one token for each image, without decoding it."""
        from mistral_common.tokens.tokenizers.image import ImageEncoding

        ids = {word: tokenizer.text.get_special_token(word) for word in (self.placeholder, _BREAK, _END)}
        instruct = tokenizer.chat.instruct_tokenizer
        instruct.image_encoder = lambda chunk: ImageEncoding([ids[self.placeholder]], np.empty(0))
        return ids

    def _whole_pixels(self, edge: float) -> int:
        return round(edge)


def _cubic(values: NDArray[Any], length: int, axis: int) -> NDArray[np.float32]:
    """OpenCV's INTER_CUBIC: four neighbours however much it shrinks, a = -0.75, and repeated edges."""
    old = values.shape[axis]
    centres = (np.arange(length) + 0.5) * (old / length) - 0.5
    neighbours = np.floor(centres).astype(int) + np.arange(-1, 3)[:, None]
    x = np.abs(neighbours - centres)
    weights = np.where(x <= 1, (1.25 * x - 2.25) * x * x + 1, -0.75 * (((x - 5) * x + 8) * x - 4)).astype(np.float32)
    terms = (
        values.take(indices, axis, mode="clip") * own.reshape(-1, *[1] * (2 - axis))
        for indices, own in zip(neighbours, weights, strict=True)
    )
    total: NDArray[np.float32] = sum(terms, next(terms))
    return total


def load(options: Options, tokenizer: Any) -> Family | None:
    """Returns None for a Llava model whose vision tower is not Pixtral's."""
    if options.of_model("vision_config.model_type", "") != "pixtral":
        return None
    return with_merged_patches(options, tokenizer, 1)


def with_merged_patches(options: Options, tokenizer: Any, side: int) -> Family:
    """A token stands for a square of patches with that side."""
    patch = options.of_model("vision_config.patch_size", 16) * side
    largest = options.of_model("vision_config.image_size", 1024) // patch * patch
    if hasattr(tokenizer, "backend_tokenizer"):
        options.read_files()
        mean, deviation = options.colour("image_mean", CLIP_MEAN), options.deviation("image_std", CLIP_DEVIATION)
        resample = Resampling(options.count("resample", Resampling.BICUBIC.value, 0, 5))
        return Pixtral(mean, deviation, options.edge("size", min(1024, largest), 1, largest), patch, resample)
    if (encoder := tokenizer.chat.instruct_tokenizer.image_encoder) is None:
        raise wrong_tokenizer("it takes no images, as a tokenizer.model.v7m1 or Pixtral's tekken.json would")
    config = encoder.image_config
    if (theirs := config.image_patch_size * config.spatial_merge_size) != patch:
        raise wrong_tokenizer(f"it has a token for every {theirs} pixels, and the model's patches are {patch} wide")
    return MistralPixtral(
        CLIP_MEAN, CLIP_DEVIATION, options.edge("size", min(config.max_image_size, largest), 1, largest), patch
    )
