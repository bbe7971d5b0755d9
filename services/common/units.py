"""Counts and sizes as people write them."""

import re
from fractions import Fraction


def parse_count(text: str) -> int:
    """A positive whole number. As in vLLM, 2k is 2,000 and 2K is 2,048; so too m, M, g, G, and KiB, MiB, GiB."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)(?:([kmg])|([KMG])(?:iB)?)?", text.strip(), re.ASCII)
    if match:
        number, decimal, binary = match.groups()
        scale = 1000 ** ("kmg".index(decimal) + 1) if decimal else 1024 ** ("KMG".index(binary) + 1) if binary else 1
        value = Fraction(number) * scale
        if value >= 1 and value.denominator == 1:
            return int(value)
    raise ValueError("it must be a whole number above 0, such as 4096, 4k (4,000) or 4K (4,096)")


def format_bytes(size: float) -> str:
    for unit in ("bytes", "KiB", "MiB"):
        if size < 1024:
            return f"{size:.0f} {unit}"
        size /= 1024
    return f"{size:.1f} GiB"


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def round_up(count: int, multiple: int) -> int:
    return ceil_div(count, multiple) * multiple
