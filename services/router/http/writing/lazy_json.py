"""JSON whose long lists are computed while it is sent, so that it is never in memory all at once."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from msgspec.json import encode

T = TypeVar("T")

_MAX_EAGER_COST = 512


def lazy_if_long(items: Iterable[T], cost: int) -> list[T] | Iterator[T]:
    """`cost` is how many logprobs the items hold, or other values that take as long to format."""
    return list(items) if cost <= _MAX_EAGER_COST else iter(items)


def fragments(value: Any) -> Iterator[bytes]:
    """Encode a value bit by bit. An iterator anywhere in it is written as an array."""
    try:
        whole = encode(value)
    except TypeError:  # It holds an iterator.
        whole = b""
    if whole:
        yield whole
    elif isinstance(value, dict):
        for place, (key, item) in enumerate(value.items()):
            yield (b"," if place else b"{") + encode(key) + b":"
            yield from fragments(item)
        yield b"}"
    else:
        yield b"["
        for place, item in enumerate(value):
            yield b"," if place else b""
            yield from fragments(item)
        yield b"]"
