"""What a prompt's images change about its rows: their rotary positions, and how far ahead they see.

Both are offsets from a row's position, so a step without images leaves the device's zeros as they are.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ...protocol.image_pb2 import ImageSpan
from ..engine.step import Step

# The kernels' `ImageRow`. M-RoPE has three axes, and `AHEAD` counts the later tokens of an image that is seen whole.
TIME, HEIGHT, WIDTH, AHEAD, IMAGE_ROW_WORDS = range(5)


class ImageRows:
    """A runner's record of the images in its slots."""

    def __init__(self) -> None:
        self._offsets: dict[int, NDArray[np.int32]] = {}  # By slot.
        self._written = 0  # How many of the device's rows may not be zero.

    def of_step(self, step: Step) -> NDArray[np.int32] | None:
        """The first rows to write on the device, if any. They may be more than the step has."""
        for admission in step.admissions:
            self._offsets.pop(admission.slot, None)
            if admission.images:
                self._offsets[admission.slot] = _offsets_by_position(admission.images)
        if not (self._offsets or self._written):
            return None
        stale, self._written, first = self._written, 0, 0
        rows = np.zeros((max(sum(step.counts), stale), IMAGE_ROW_WORDS), np.int32)
        for slot, start, count in zip(step.slots, step.starts, step.counts, strict=True):
            if (offsets := self._offsets.get(slot)) is not None:
                rows[first : first + count] = offsets.take(np.arange(start, start + count), axis=0, mode="clip")
                self._written = first + count
            first += count
        return rows if stale or self._written else None


def _offsets_by_position(images: Sequence[ImageSpan]) -> NDArray[np.int32]:
    """Up to the position after the last image, whose offsets hold for all later ones.

    With M-RoPE, an image's tokens share one time, and count their rows and columns from it. The text after it goes on
    from the largest of those, so an image takes only as many positions as its longer edge has tokens.
    """
    end = images[-1].start + images[-1].count
    offsets, shift, text_start = np.zeros((end + 1, IMAGE_ROW_WORDS), np.int32), 0, 0
    for image in images:
        offsets[text_start : image.start, :AHEAD] = shift
        text_start, index = image.start + image.count, np.arange(image.count)
        own = offsets[image.start : text_start]
        if image.columns:
            own[:, HEIGHT], own[:, WIDTH] = divmod(index, image.columns)
            own[:, :AHEAD] += shift - index[:, None]
            shift += max(image.columns, image.count // image.columns) - image.count
        if image.is_whole:
            own[:, AHEAD] = index[::-1]
    offsets[end, :AHEAD] = shift
    return offsets
