"""From the bytes on the wire to JSON values, at a bounded cost: the event loop that parses them serves every stream."""

import asyncio
import contextlib
import itertools
import zlib
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from ...common.errors import RequestError, quoted
from ...common.request_limits import (
    MAX_BODY_SILENCE_SECONDS,
    MAX_JSON_DEPTH,
    MAX_JSON_ITEMS,
    MAX_JSON_STRUCTURES,
    MAX_REQUEST_BYTES,
)

_MISMATCH = "it does not match its Content-Length or Transfer-Encoding"
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # Read as signed bytes: in, and out.
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


async def read_body(http: web.Request) -> bytes:
    if (http.content_length or 0) > MAX_REQUEST_BYTES:
        raise web.HTTPRequestEntityTooLarge(MAX_REQUEST_BYTES, http.content_length or 0)
    encoding = http.headers.get("Content-Encoding", "").lower() or "identity"
    if encoding not in ("identity", "gzip", "deflate"):
        raise RequestError("Content-Encoding", f"it must be gzip, deflate or identity, not {quoted(encoding)}")
    try:
        body = await (http.read() if http.content.is_eof() else _read_as_it_comes(http))
    except (web.RequestPayloadError, HttpProcessingError):
        raise RequestError("body", _MISMATCH) from None
    return body if encoding == "identity" else _inflate(body)


def decode_json(body: bytes) -> Any:
    _check_size(body)
    try:
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError("body", f"it is not valid JSON: {error}") from None


async def _read_as_it_comes(http: web.Request) -> bytes:
    """aiohttp says nothing of a bad chunk in the middle of a body. To us it looks like a client that has stalled."""
    body = bytearray()
    while not http.content.at_eof():
        try:
            body += await asyncio.wait_for(http.content.readany(), MAX_BODY_SILENCE_SECONDS)
        except TimeoutError:
            raise RequestError("body", f"{_MISMATCH}, or it stopped for {MAX_BODY_SILENCE_SECONDS} s") from None
        if len(body) > MAX_REQUEST_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_REQUEST_BYTES, len(body))
    return bytes(body)


def _inflate(packed: bytes) -> bytes:
    inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
    with contextlib.suppress(zlib.error):
        body = inflater.decompress(packed, MAX_REQUEST_BYTES + 1)
        if len(body) > MAX_REQUEST_BYTES:
            raise web.HTTPRequestEntityTooLarge(MAX_REQUEST_BYTES, len(body))
        if inflater.eof and not inflater.unused_data:
            return body
    raise RequestError("body", "it does not match its Content-Encoding")


def _check_size(body: bytes) -> None:
    """Three bytes of JSON can become a hundred of Python, so values are counted before any is built."""
    if len(body) <= MAX_JSON_STRUCTURES and body.count(b"[") + body.count(b"{") <= MAX_JSON_DEPTH:
        return
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")  # Each quote that is left opens or closes a string.
    strings = unescaped.count(b'"') // 2
    outside = b"".join(unescaped.split(b'"')[::2]) if strings <= MAX_JSON_STRUCTURES else b""
    if strings + outside.count(b"[") + outside.count(b"{") > MAX_JSON_STRUCTURES:
        raise RequestError("body", f"it has more than {MAX_JSON_STRUCTURES} strings, arrays and objects")
    if outside.count(b",") >= MAX_JSON_ITEMS:
        raise RequestError("body", f"its arrays and objects have more than {MAX_JSON_ITEMS} entries")
    steps = memoryview(outside.translate(_STEPS, _NOT_BRACKETS)[: 2 * MAX_JSON_STRUCTURES]).cast("b")
    if max(itertools.accumulate(steps), default=0) > MAX_JSON_DEPTH:
        raise RequestError("body", f"its arrays and objects nest more than {MAX_JSON_DEPTH} deep")
