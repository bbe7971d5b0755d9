"""Sends JSON, as one response or as server-sent events."""

import asyncio
import contextlib
import socket
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from typing import Any

from aiohttp import web
from msgspec.json import encode

from .lazy_json import fragments

_CHUNK_BYTES = 64 * 1024
_MAX_UNSENT_BYTES = 64 * 1024
# A long response sleeps now and then. gRPC's thread needs the GIL for each message, and never gets it from an event
# loop that only pauses to poll.
_WORK_SECONDS, _REST_SECONDS = 0.004, 0.001
_EVENT_STREAM = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=encode(body), status=status, headers=headers, content_type="application/json")


async def send_lazy_json(http: web.Request, body: Any) -> web.StreamResponse:
    """`body` may hold lazy lists. A short response goes out in one write with its length, and a long one in chunks."""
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


async def send_events(
    http: web.Request, write_events: Callable[[web.StreamResponse], Awaitable[None]]
) -> web.StreamResponse:
    """Open a stream of server-sent events, and let `write_events` fill it and end it."""
    response = web.StreamResponse(headers=_EVENT_STREAM)

    async def send() -> None:
        with contextlib.suppress(ConnectionError):  # The client has left.
            await response.prepare(http)
            _bound_send_buffer(http)
            await write_events(response)

    # Without a task of its own, each token would resume every handler and middleware above this one.
    await asyncio.create_task(send())
    return response


async def write_in_turns(response: web.StreamResponse, parts: Iterable[bytes]) -> None:
    """Write something long, and let the other streams run in between."""
    async for chunk in _chunks(parts):
        await response.write(chunk)
        await asyncio.sleep(0)


async def _chunks(parts: Iterable[bytes]) -> AsyncGenerator[bytes, None]:
    """Join `parts` into chunks. Only the last is shorter than `_CHUNK_BYTES`."""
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


def _bound_send_buffer(http: web.Request) -> None:
    """Otherwise the kernel would buffer megabytes for a client that has stopped reading, before we noticed."""
    if http.transport and (connection := http.transport.get_extra_info("socket")):
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _MAX_UNSENT_BYTES)
