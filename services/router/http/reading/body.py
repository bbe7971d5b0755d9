"""Receives, decompresses and decodes a JSON body at a bounded cost, because the same process serves every stream."""

import asyncio
import codecs
import contextlib
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from ....common.errors import RequestError, quoted
from ....common.requests.limits import MAX_BODY_SILENCE_SECONDS, MAX_JSON_DEPTH, MAX_JSON_ITEMS, MAX_JSON_STRUCTURES
from ...records.memory import Reservation

_LARGE_BODY_BYTES = 1024 * 1024

_MISMATCH = "it does not match its Content-Length or Transfer-Encoding"
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_COMPRESSED_BYTES_AT_ONCE = 4096  # They expand to 4 MiB at most.
_SCANNED_BYTES_AT_ONCE = 256 * 1024  # No other thread runs during one call of a method of bytes.
_DEPTH_STEPS = bytes.maketrans(
    b"[{]}", b"\x01\x01\xff\xff"
)  # As signed bytes, these are the changes in depth: +1 and -1.
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


class TooLarge(RequestError):
    def __init__(self, max_bytes: int) -> None:
        super().__init__("body", f"it is over the limit of {max_bytes >> 20} MiB")


async def read_body(http: web.Request, max_bytes: int, reservation: Reservation) -> bytes:
    """A large body is charged to `reservation` as it arrives."""
    if (http.content_length or 0) > max_bytes:
        raise TooLarge(max_bytes)
    encoding = http.headers.get("Content-Encoding", "").lower() or "identity"
    if encoding not in ("identity", "gzip", "deflate"):
        raise RequestError("Content-Encoding", f"it must be gzip, deflate or identity, not {quoted(encoding)}")
    try:
        body = await _read_as_it_comes(http, max_bytes, reservation)
    except (web.RequestPayloadError, HttpProcessingError):
        raise RequestError("body", _MISMATCH) from None
    return body if encoding == "identity" else await _inflate(body, max_bytes, reservation)


def decode_json(body: bytes) -> Any:
    _check_size(body)
    try:
        return msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError("body", f"it is not valid JSON: {error}") from None


async def _read_as_it_comes(http: web.Request, max_bytes: int, reservation: Reservation) -> bytes:
    """aiohttp says nothing of a bad chunk in the middle of a body. To us it looks like a client that has stalled."""
    chunks, size = [], 0
    while not http.content.at_eof():
        try:
            reading = http.content.readany()
            chunk = await (reading if http.content.is_eof() else asyncio.wait_for(reading, MAX_BODY_SILENCE_SECONDS))
        except TimeoutError:
            raise RequestError("body", f"{_MISMATCH}, or it stopped for {MAX_BODY_SILENCE_SECONDS} s") from None
        size = _count(chunk, size, max_bytes, reservation)
        chunks.append(chunk)
    return b"".join(chunks)


async def _inflate(compressed: bytes, max_bytes: int, reservation: Reservation) -> bytes:
    """Decompress a little at a time, and let the other streams run in between."""
    inflater, chunks, size = zlib.decompressobj(_GZIP_OR_ZLIB), [], 0
    with contextlib.suppress(zlib.error):
        for start in range(0, len(compressed), _COMPRESSED_BYTES_AT_ONCE):
            if inflater.eof:
                break
            chunks.append(inflater.decompress(compressed[start : start + _COMPRESSED_BYTES_AT_ONCE]))
            size = _count(chunks[-1], size, max_bytes, reservation)
            await asyncio.sleep(0)
        else:
            if inflater.eof and not inflater.unused_data:
                return b"".join(chunks)
    raise RequestError("body", "it does not match its Content-Encoding")


def _count(chunk: bytes, size: int, max_bytes: int, reservation: Reservation) -> int:
    """Return the body's size with the chunk added."""
    if (size := size + len(chunk)) > max_bytes:
        raise TooLarge(max_bytes)
    if size > _LARGE_BODY_BYTES:
        reservation.grow(len(chunk))
    return size


def _check_size(body: bytes) -> None:
    """Three bytes of JSON can become a hundred of Python, so values are counted before any is built."""
    if len(body) <= MAX_JSON_STRUCTURES and body.count(b"[") + body.count(b"{") <= MAX_JSON_DEPTH:
        return
    outside = bytearray()
    for quotes, chunk in _outside_strings(body):
        outside += chunk
        if quotes // 2 > MAX_JSON_STRUCTURES:
            break
    if quotes // 2 + outside.count(b"[") + outside.count(b"{") > MAX_JSON_STRUCTURES:
        raise RequestError("body", f"it has more than {MAX_JSON_STRUCTURES} strings, arrays and objects")
    if outside.count(b",") >= MAX_JSON_ITEMS:
        raise RequestError("body", f"its arrays and objects have more than {MAX_JSON_ITEMS} entries")
    steps = memoryview(outside.translate(_DEPTH_STEPS, _NOT_BRACKETS)[: 2 * MAX_JSON_STRUCTURES]).cast("b")
    if max(itertools.accumulate(steps), default=0) > MAX_JSON_DEPTH:
        raise RequestError("body", f"its arrays and objects nest more than {MAX_JSON_DEPTH} deep")


def _outside_strings(body: bytes) -> Iterator[tuple[int, bytes]]:
    """For each chunk, yield how many quotes have opened or closed a string so far, and the bytes outside strings."""
    start = quotes = 0
    while start < len(body):
        chunk = body[start : start + _SCANNED_BYTES_AT_ONCE]
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"")
            start += chunk.endswith(b"\\")  # Skip the byte that it escapes, which starts the next chunk.
            chunk = chunk.replace(b'\\"', b"")
        between = chunk.split(b'"')
        outside = b"".join(between[quotes % 2 :: 2])
        start, quotes = start + _SCANNED_BYTES_AT_ONCE, quotes + len(between) - 1
        yield quotes, outside
