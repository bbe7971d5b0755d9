"""Reads the text files that people write by hand, however their editor saved them."""

import json
import os

_MAX_BYTES = 1 << 20


def decode_text(raw: bytes) -> str:
    """UTF-8 or UTF-16, with or without a byte-order mark: the same rule by which json.loads reads config.json."""
    return raw.decode(json.detect_encoding(raw))


def read_small_file(path: str) -> str:
    """The text of a file that a flag names. Raises OSError or ValueError."""
    with open(os.path.expanduser(path), "rb") as file:
        raw = file.read(_MAX_BYTES + 1)
    if len(raw) > _MAX_BYTES:
        raise ValueError("it is over 1 MiB")
    return decode_text(raw)
