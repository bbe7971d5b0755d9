"""JSON whose long lists are made while it is sent, so that it is never held whole and holds up no stream."""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from aiohttp import web
from msgspec.json import encode

T = TypeVar("T")

_MOST_AT_ONCE = 512  # Logprobs, or values as costly.
_CHUNK_BYTES = 64 * 1024


def listed(items: Iterable[T], cost: int) -> list[T] | Iterator[T]:
    return list(items) if cost <= _MOST_AT_ONCE else iter(items)


def fragments(value: Any) -> Iterator[bytes]:
    """An iterator within it stands for a list."""
    try:
        whole = encode(value)
    except TypeError:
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


def chunks(parts: Iterable[bytes]) -> Iterator[bytes]:
    """Only the last is shorter than `_CHUNK_BYTES`."""
    chunk = bytearray()
    for part in parts:
        chunk += part
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)


async def write_in_turns(response: web.StreamResponse, parts: Iterable[bytes]) -> None:
    for chunk in chunks(parts):
        await response.write(chunk)
        await asyncio.sleep(0)


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=encode(body), status=status, headers=headers, content_type="application/json")


async def respond(http: web.Request, body: Any) -> web.StreamResponse:
    """A short one goes out in one write, with its length."""
    parts = fragments(body)
    if len(first := next(chunks(parts))) < _CHUNK_BYTES:
        return web.Response(body=first, content_type="application/json")
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    with contextlib.suppress(ConnectionError):  # The client has left.
        await response.prepare(http)
        await response.write(first)
        await write_in_turns(response, parts)
        await response.write_eof()
    return response
