"""JSON whose long lists are made while it is sent, so that it is never held whole and holds up no stream."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Iterable, Iterator
from typing import Any, TypeVar

from aiohttp import web
from msgspec.json import encode

T = TypeVar("T")

_MOST_AT_ONCE = 512  # Logprobs, or values as costly.
_CHUNK_BYTES = 64 * 1024
# gRPC's thread needs the GIL for each message, and never gets it from an event loop that only pauses to poll.
_WORK_SECONDS, _REST_SECONDS = 0.004, 0.001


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


async def _chunks(parts: Iterable[bytes]) -> AsyncGenerator[bytes, None]:
    """Only the last is shorter than `_CHUNK_BYTES`."""
    chunk, until = bytearray(), time.monotonic() + _WORK_SECONDS
    for part in parts:
        chunk += part
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
        if time.monotonic() > until:
            await asyncio.sleep(_REST_SECONDS)
            until = time.monotonic() + _WORK_SECONDS
    yield bytes(chunk)


async def write_in_turns(response: web.StreamResponse, parts: Iterable[bytes]) -> None:
    async for chunk in _chunks(parts):
        await response.write(chunk)
        await asyncio.sleep(0)


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=encode(body), status=status, headers=headers, content_type="application/json")


async def respond(http: web.Request, body: Any) -> web.StreamResponse:
    """A short one goes out in one write, with its length."""
    chunks = _chunks(fragments(body))
    if len(first := await anext(chunks)) < _CHUNK_BYTES:
        await chunks.aclose()
        return web.Response(body=first, content_type="application/json")
    response = web.StreamResponse(headers={"Content-Type": "application/json"})
    with contextlib.suppress(ConnectionError):  # The client has left.
        await response.prepare(http)
        await response.write(first)
        async for chunk in chunks:
            await response.write(chunk)
        await response.write_eof()
    return response
