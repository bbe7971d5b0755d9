"""Images, as the engine sees them: rows of features that stand in for some tokens' embeddings."""

import bisect
from collections import OrderedDict
from collections.abc import Iterator
from typing import Protocol

from ...protocol.image_pb2 import Image, ImagePlace, ImageSpan
from ...protocol.report_pb2 import Heartbeat
from .sequence import Sequence
from .step import Features, Floats


class Encoder(Protocol):
    """A vision tower, with its projection. Only rank 0 has one."""

    @property
    def width(self) -> int:
        """Of a row of features: the language model's hidden size, or a multiple of it."""
        ...

    def heartbeat(self) -> Heartbeat:
        """That of the thread which is encoding, for the liveness check. Any thread may call it."""
        ...

    def encode(self, image: Image) -> Floats:
        """[rows, width], the same bits every time. One thread calls it, beside the step loop.

        An exception fails the requests that need this image, and no others.
        """
        ...


class FeatureCache:
    """By an image's hash. The least recently used go first, but a sequence keeps hold of those that it still needs."""

    def __init__(self, most_bytes: int) -> None:
        self._room = most_bytes
        self._entries: OrderedDict[bytes, Floats] = OrderedDict()

    def get(self, digest: bytes) -> "Floats | None":
        if digest in self._entries:
            self._entries.move_to_end(digest)
        return self._entries.get(digest)

    def put(self, digest: bytes, features: Floats) -> None:
        """The cache must not have them yet."""
        self._entries[digest] = features
        self._room -= features.nbytes
        while self._room < 0:
            self._room += self._entries.popitem(last=False)[1].nbytes


def missing_images(sequence: Sequence, start: int) -> list[ImagePlace]:
    """The images that it needs, and does not hold, to be fed from `start` on."""
    return [
        place
        for place in sequence.images
        if place.starts[-1] + place.counts[-1] > start and place.hash not in sequence.features
    ]


def spans_of(sequence: Sequence, are_whole: bool) -> tuple[ImageSpan, ...]:
    """The runs of image tokens that the device must know of: those that are seen whole, or that have M-RoPE."""
    return tuple(
        ImageSpan(start=start, count=count, columns=place.columns, is_whole=are_whole)
        for place in sequence.images
        if are_whole or place.columns
        for start, count in zip(place.starts, place.counts, strict=True)
    )


def run_across(sequence: Sequence, end: int) -> range | None:
    """The run of an image's tokens that a chunk would cut in two, if it stopped before the position `end`."""
    for place in sequence.images:
        if (run := bisect.bisect_left(place.starts, end) - 1) >= 0 and end < place.starts[run] + place.counts[run]:
            return range(place.starts[run], place.starts[run] + place.counts[run])
    return None


def features_between(sequence: Sequence, start: int, end: int, first_row: int) -> Iterator[Features]:
    """For a step that feeds the positions from `start` up to `end`, from its row `first_row` on."""
    for place in sequence.images:
        taken, runs = 0, bisect.bisect_left(place.starts, end)
        for first, count in zip(place.starts[:runs], place.counts[:runs], strict=True):
            low, high = max(first, start), min(first + count, end)
            if low < high:
                rows = sequence.features[place.hash][taken + low - first : taken + high - first]
                yield Features(first_row + low - start, rows)
            taken += count
