"""Files become what a person sees, or a refusal that says why."""

import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from tests.support.pictures import noise, saved
from tokenyard.common.requests.limits import MAX_IMAGE_BYTES
from tokenyard.tokenizer.images.decoding import BadImage, decode, measure

WHITE, RED = [255, 255, 255], [255, 0, 0]
KINDS = ["PNG", "JPEG", "WEBP", "GIF"]


def png(width, height, depth, colour_type, row=b"", **chunks):
    """Written by hand, since Pillow writes few of the depths. Every row is the same."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    chunks = {"IHDR": header, **chunks, "IDAT": zlib.compress((b"\0" + row) * height if row else b""), "IEND": b""}
    bodies = [name.encode() + data for name, data in chunks.items()]
    framed = (struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body)) for body in bodies)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def seen(file):
    picture = decode(file)
    assert picture.mode == "RGB" and picture.size == measure(file)
    return np.asarray(picture).astype(int)


# From the EXIF standard: how a camera stores an upright scene under each orientation.
STORED = {
    1: lambda x: x,
    2: np.fliplr,
    3: lambda x: np.rot90(x, 2),
    4: np.flipud,
    5: lambda x: x.swapaxes(0, 1),
    6: np.rot90,
    7: lambda x: np.rot90(x, 2).swapaxes(0, 1),
    8: lambda x: np.rot90(x, -1),
}


@pytest.mark.parametrize("orientation", STORED)
@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_a_photo_is_turned_upright(kind, orientation):
    upright = np.asarray(noise(3, 2).resize((48, 32), Image.Resampling.NEAREST))
    (exif := Image.Exif())[0x0112] = orientation
    file = saved(
        Image.fromarray(STORED[orientation](upright)), kind, exif=exif, lossless=True, quality=99, subsampling=0
    )
    assert np.abs(seen(file) - upright).max() <= 3


@pytest.mark.filterwarnings("ignore:.*EXIF")
def test_damaged_exif_is_passed_over():
    assert seen(saved(noise(8, 4), "JPEG", exif=b"Exif\0\0II*\0\xff\xff\xff\x7fjunk")).shape == (4, 8, 3)


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        (png(3, 1, 8, 6, bytes([0, 0, 0, 0, 255, 0, 0, 255, 0, 0, 0, 128])), [WHITE, RED, [127] * 3]),
        (png(2, 1, 8, 4, bytes([0, 0, 9, 255])), [WHITE, [9] * 3]),
        (png(2, 1, 8, 3, bytes([0, 1]), PLTE=bytes([0, 0, 0, *RED]), tRNS=b"\0"), [WHITE, RED]),
        (png(2, 1, 8, 3, bytes([0, 1]), PLTE=bytes([0, 0, 0, *RED]), tRNS=b"\x80\xff"), [[127] * 3, RED]),
        (png(2, 1, 8, 2, bytes([1, 2, 3, *RED]), tRNS=bytes([0, 1, 0, 2, 0, 3])), [WHITE, RED]),
        (png(2, 1, 8, 0, bytes([7, 8]), tRNS=bytes([0, 7])), [WHITE, [8] * 3]),
        (png(2, 1, 1, 0, b"\x40"), [[0] * 3, WHITE]),
        (png(2, 1, 1, 0, b"\x40", tRNS=bytes(2)), [WHITE, WHITE]),
        (png(2, 1, 2, 0, b"\x60", tRNS=bytes([0, 1])), [WHITE, [170] * 3]),
        (png(2, 1, 4, 0, b"\x12", tRNS=bytes([0, 1])), [WHITE, [34] * 3]),
        (png(3, 1, 16, 0, bytes([0, 0, 128, 0, 255, 255])), [[0] * 3, [128] * 3, WHITE]),
        (png(2, 1, 16, 0, bytes([9, 1, 9, 2]), tRNS=bytes([9, 1])), [WHITE, [9] * 3]),
        (
            png(2, 1, 16, 2, bytes([1, 9, 2, 9, 3, 9, 9, 0, 9, 0, 9, 0]), tRNS=bytes([1, 9, 2, 9, 3, 9])),
            [WHITE, [9] * 3],
        ),
        (png(2, 1, 16, 4, bytes([0, 0, 0, 0, 64, 0, 255, 255])), [WHITE, [64] * 3]),
        (png(1, 1, 16, 6, bytes([255, 255, 0, 0, 0, 0, 255, 255])), [RED]),
    ],
    ids=lambda each: "" if isinstance(each, list) else f"depth {each[24]}, type {each[25]}",
)
def test_every_kind_of_png_is_seen_on_white(file, expected):
    assert seen(file).tolist() == [expected]


@pytest.mark.parametrize("kind", ["WEBP", "GIF"])
def test_the_other_formats_transparency_is_white(kind):
    picture = Image.fromarray(np.uint8([[[0, 0, 0, 0], [*RED, 255]]]))
    assert seen(saved(picture, kind, lossless=True)).tolist() == [[WHITE, RED]]


@pytest.mark.parametrize(("mode", "colour", "expected"), [("CMYK", (0, 255, 255, 0), RED), ("L", 90, [90] * 3)])
def test_a_jpeg_may_be_cmyk_or_grey(mode, colour, expected):
    assert np.abs(seen(saved(Image.new(mode, (8, 8), colour), "JPEG", progressive=True)) - expected).max() <= 2


@pytest.mark.parametrize("kind", ["PNG", "WEBP", "GIF", "MPO"])
def test_an_animation_is_its_first_frame(kind):
    red, blue = (Image.new("RGB", (8, 8), colour) for colour in ("red", "blue"))
    assert np.abs(seen(saved(red, kind, save_all=True, append_images=[blue], lossless=True)) - RED).max() <= 2


@pytest.mark.parametrize("kind", ["BMP", "TIFF", "PPM", "ICO", "EPS"])
def test_other_formats_are_refused_unread(kind):
    with pytest.raises(BadImage, match="not a PNG, JPEG, WebP or GIF"):
        measure(saved(noise(16, 16), kind))


@pytest.mark.parametrize(
    ("file", "words"),
    [
        (b"", "it is empty"),
        (png(8001, 8000, 8, 0), "8,001 x 8,000 pixels, and the limit is 64,000,000"),
        (png(2**31 - 1, 2**31 - 1, 8, 0), "the limit is 64,000,000"),
        (png(1, 1001, 8, 0), "at most 1,000 times the other"),
        (png(0, 5, 8, 0), "damaged PNG"),
        (b"GIF89a\1\0\1\0\0\0\0,\0\0\0\0\xff\xff\xff\xff\0\2\0;", "limit of 64,000,000 pixels"),
        (saved(noise(8, 8), "JPEG")[:-2] + b"\xff\xda\0\x08" * 100, "limit of 100 scans"),
        (b"\xff\xd8" + b"\xff\xe1\0\x08Exif\0\0" * 101, "limit of 100 EXIF segments"),
        (b"\xff\xd8" + b"\xff" * 20_000, "too many small chunks"),
    ],
    ids=range(9),
)
def test_the_header_is_enough_to_refuse(file, words):
    with pytest.raises(BadImage, match=words):
        measure(file)


def test_pieces_after_the_pixels_are_limited_too():
    file, piece = saved(noise(8, 8)), b"\0\0\0\0abCd" + struct.pack(">I", zlib.crc32(b"abCd"))
    assert seen(file[:-12] + piece * 10_000 + file[-12:]).shape == (8, 8, 3)
    with pytest.raises(BadImage, match="too many small chunks"):
        decode(file[:-12] + piece * 60_000 + file[-12:])


def test_the_limits_are_exact():
    assert measure(png(8000, 8000, 8, 0)) == (8000, 8000) and measure(png(1000, 1, 8, 0)) == (1000, 1)
    file = saved(noise(2, 2)).ljust(MAX_IMAGE_BYTES, b"\0")
    assert measure(file) == (2, 2)
    with pytest.raises(BadImage, match="the limit is 20 MiB"):
        measure(file + b"\0")


@pytest.mark.parametrize("kind", KINDS)
def test_a_file_that_is_cut_short_is_refused(kind):
    file = saved(noise(64, 64), kind)
    with pytest.raises(BadImage, match=f"damaged {kind} file"):
        decode(file[: len(file) * 2 // 3])


FILES = [saved(noise(9, 7), kind) for kind in KINDS]


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=300)
@given(st.sampled_from(FILES), st.dictionaries(st.integers(0, 999), st.integers(0, 255), min_size=1, max_size=4))
def test_any_damage_gives_a_picture_of_the_measured_size_or_a_refusal(file, changes):
    damaged = bytearray(file)
    for position, value in changes.items():
        damaged[position % len(file)] = value
    try:
        seen(bytes(damaged))
    except BadImage as error:
        assert str(error).startswith("it ")
