"""Decodes an image file to the pixels that a viewer would show. Size limits are checked from its header first."""

import contextlib
import io
import itertools
import re
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, GifImagePlugin, Image, ImageFile, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from ...common.errors import brief
from ...common.requests.limits import MAX_IMAGE_BYTES
from .family import BadImage, Size

MOST_PIXELS = 64_000_000
MOST_ASPECT = 1000
MOST_SCANS = 100  # Of a progressive JPEG. Each may cost a pass over all its pixels, and an ordinary one has ten.
# Pillow walks a file's structure in Python, a read at a time, so a file made of tiny chunks would take minutes.
_MOST_HEADER_READS, _MOST_READS = 10_000, 100_000
_MOST_EXIF_SEGMENTS = 100  # Pillow joins a JPEG's EXIF segments in quadratic time.
_SCAN = re.compile(rb"\xff\xda\x00[\x08\x0a\x0c\x0e]")

# A file's first bytes choose its decoder. Pillow's other decoders are never tried.
_FORMATS: dict[bytes, type[ImageFile.ImageFile]] = {
    rb"\x89PNG\r\n\x1a\n": PngImagePlugin.PngImageFile,
    rb"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    rb"RIFF....WEBP": WebPImagePlugin.WebPImageFile,
    rb"GIF8[79]a": GifImagePlugin.GifImageFile,
}
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_PNG_DEPTH = 24  # Where a PNG has its bits for each sample.


class _CountedFile(io.BytesIO):
    reads_left = _MOST_HEADER_READS

    def read(self, size: int | None = -1, /) -> bytes:
        self.reads_left -= 1
        if self.reads_left < 0:
            raise BadImage("it is made of too many small chunks")
        return super().read(size)


def measure(file: bytes) -> Size:
    """The size that the image will have once it is decoded and turned upright."""
    with _opened(file) as picture:
        return Size(*picture.size[:: -1 if _orientation(picture) >= 5 else 1])


def decode(file: bytes) -> Image.Image:
    """Decode to RGB. An animation gives its first frame."""
    with _opened(file) as stored:
        turn = _TURNS.get(_orientation(stored))
        stored.load()
        picture = _eight_bits(stored, file[_PNG_DEPTH]) if stored.format == "PNG" else stored
        if picture.has_transparency_data:
            layer, picture = picture.convert("RGBA"), Image.new("RGB", picture.size, "white")
            picture.paste(layer, mask=layer)
        picture = picture if picture.mode == "RGB" else picture.convert("RGB")
        return picture if turn is None else picture.transpose(turn)


@contextlib.contextmanager
def _opened(file: bytes) -> Iterator[ImageFile.ImageFile]:
    if len(file) > MAX_IMAGE_BYTES:
        raise BadImage(f"it has {len(file):,} bytes, and the limit is {MAX_IMAGE_BYTES >> 20} MiB")
    reader = next((reader for start, reader in _FORMATS.items() if re.match(start, file, re.DOTALL)), None)
    if reader is None:
        raise BadImage("it is not a PNG, JPEG, WebP or GIF file" if file else "it is empty")
    if reader.format == "JPEG":
        _check_segments(file)
    try:
        picture = reader(counted := _CountedFile(file))
        _check_size(*picture.size)
        counted.reads_left = _MOST_READS
        yield picture
    except BadImage:
        raise
    except Image.DecompressionBombError:
        raise BadImage(f"it has more than the limit of {MOST_PIXELS:,} pixels") from None
    except Exception as error:  # A decoder may raise anything on a damaged file.
        raise BadImage(f"it is a damaged {reader.format} file: {brief(error)}") from None


def _check_size(width: int, height: int) -> None:
    if width * height > MOST_PIXELS:
        raise BadImage(f"it is {width:,} x {height:,} pixels, and the limit is {MOST_PIXELS:,} in all")
    if max(width, height) > MOST_ASPECT * min(width, height):
        raise BadImage(
            f"it is {width:,} x {height:,} pixels, and one edge may be at most {MOST_ASPECT:,} times the other"
        )


def _check_segments(file: bytes) -> None:
    if any(itertools.islice(_SCAN.finditer(file), MOST_SCANS, None)):
        raise BadImage(f"it has more than the limit of {MOST_SCANS} scans")
    if file.count(b"Exif\0\0") > _MOST_EXIF_SEGMENTS:
        raise BadImage(f"it has more than the limit of {_MOST_EXIF_SEGMENTS} EXIF segments")


def _orientation(picture: Image.Image) -> int:
    """As in a browser, only EXIF that comes before the pixels counts, and damaged EXIF is passed over."""
    with contextlib.suppress(Exception):
        (exif := Image.Exif()).load(picture.info["exif"])
        if (orientation := exif[ExifTags.Base.Orientation]) in _TURNS:
            return int(orientation)
    return 1


def _eight_bits(picture: Image.Image, depth: int) -> Image.Image:
    """Pillow would clip 16-bit grey, and it leaves a PNG's transparent colour at the file's own depth."""
    key = picture.info.get("transparency")
    if picture.mode == "I;16":
        values = np.asarray(picture)
        grey = (values >> 8).astype(np.uint8)
        if key is not None:
            grey[values == key] = 255
        return Image.fromarray(grey)
    if picture.mode == "RGB" and depth == 16 and key is not None:
        picture.info["transparency"] = tuple(each >> 8 for each in key)
    if picture.mode == "L" and depth < 8 and key is not None and key < 1 << depth:
        picture.info["transparency"] = key * 255 // ((1 << depth) - 1)
    return picture
