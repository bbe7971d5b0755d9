"""An image's bytes, from a data: or a file: URL."""

import binascii
import contextlib
import os
import stat
from pathlib import Path
from urllib.parse import unquote, unquote_to_bytes, urlsplit

from ....common.requests.limits import MAX_IMAGE_BYTES

_LONGEST_HEADER = 256
_DIGITS_AT_ONCE = 256 * 1024  # No other thread runs while they are decoded.
_ESCAPES = {form % digit: bytes([digit]) for digit in b"+/=" for form in (b"%%%X", b"%%%x")}


class BadImage(Exception):
    """The message says why. The code that catches it adds which image it was."""


def check_size(size: int) -> None:
    if size > MAX_IMAGE_BYTES:
        raise BadImage(f"the image is over the limit of {MAX_IMAGE_BYTES >> 20} MiB")


def read_data_url(url: str) -> bytes:
    """The URL's media type is ignored, since the bytes themselves tell the format."""
    if (comma := url.find(",", 0, _LONGEST_HEADER)) < 0 or not url[:comma].lower().endswith(";base64"):
        raise BadImage("a data: URL must start like data:image/png;base64,")
    check_size(len(url) // 2)  # A cheap first check, with room for line breaks and escapes.
    digits = url[comma + 1 :].encode()
    if b"%" in digits:
        for escape, digit in _ESCAPES.items():
            digits = digits.replace(escape, digit)
    digits = digits.translate(bytes.maketrans(b"-_", b"+/"), b" \t\r\n").rstrip(b"=")
    chunks = (digits[start : start + _DIGITS_AT_ONCE] for start in range(0, len(digits), _DIGITS_AT_ONCE))
    with contextlib.suppress(binascii.Error):
        if b"=" not in digits:
            return b"".join(binascii.a2b_base64(each + b"=" * (-len(each) % 4), strict_mode=True) for each in chunks)
    raise BadImage("its data: URL is not valid base64")


def read_file_url(url: str, folder: Path | None) -> bytes:
    """`folder` is a resolved path. Errors reveal nothing about files outside it, not even whether they exist."""
    if folder is None:
        raise BadImage("a file: URL needs a server with --allowed-local-media-path")
    try:
        parts = urlsplit(url)
        if unquote(parts.netloc) not in ("", "localhost") or not parts.path.startswith("/"):
            raise BadImage("a file: URL must start with file:///")
        names = Path(os.path.realpath(os.fsdecode(unquote_to_bytes(parts.path)))).relative_to(folder).parts
    except (ValueError, OSError):
        raise BadImage("its file is not within --allowed-local-media-path") from None
    try:
        descriptor = _open_within(folder, names)
        try:
            if not stat.S_ISREG((status := os.fstat(descriptor)).st_mode):
                raise BadImage("its file: URL does not name a plain file")
            check_size(status.st_size)
            with open(descriptor, "rb", closefd=False) as file:
                return file.read(status.st_size)
        finally:
            os.close(descriptor)
    except OSError as error:
        raise BadImage(f"its file cannot be read: {error.strerror}") from None


def _open_within(folder: Path, names: tuple[str, ...]) -> int:
    """Open each name in turn without following symlinks, since one may have appeared after the path was resolved."""
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    for name in names:
        try:
            inner = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=descriptor)
        finally:
            os.close(descriptor)
        descriptor = inner
    return descriptor
