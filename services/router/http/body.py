"""From the bytes on the wire to JSON values, at a bounded cost: the event loop that parses them serves every stream."""

import asyncio
import contextlib
import itertools
import zlib
from collections.abc import Iterator
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from ...common.errors import RequestError, quoted
from ...common.requests.limits import MAX_BODY_SILENCE_SECONDS, MAX_JSON_DEPTH, MAX_JSON_ITEMS, MAX_JSON_STRUCTURES
from ..media.memory import Claim

_LARGE_BODY_BYTES = 1024 * 1024

_MISMATCH = "it does not match its Content-Length or Transfer-Encoding"
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_PACKED_BYTES_AT_ONCE = 4096  # They unpack to 4 MiB at most.
_SCANNED_BYTES_AT_ONCE = 256 * 1024  # No other thread runs during one call of a method of bytes.
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # Read as signed bytes: in, and out.
_NOT_BRACKETS = bytes(set(range(256)) - set(b"[{]}"))


class TooLarge(RequestError):
    def __init__(self, most: int) -> None:
        super().__init__("body", f"it is over the limit of {most >> 20} MiB")


async def read_body(http: web.Request, most: int, claim: Claim) -> bytes:
    """`most` is in bytes. `claim` is charged for a large body as it comes."""
    if (http.content_length or 0) > most:
        raise TooLarge(most)
    encoding = http.headers.get("Content-Encoding", "").lower() or "identity"
    if encoding not in ("identity", "gzip", "deflate"):
        raise RequestError("Content-Encoding", f"it must be gzip, deflate or identity, not {quoted(encoding)}")
    try:
        body = await _read_as_it_comes(http, most, claim)
    except (web.RequestPayloadError, HttpProcessingError):
        raise RequestError("body", _MISMATCH) from None
    return body if encoding == "identity" else await _inflate(body, most, claim)


def decode_json(body: bytes) -> Any:
    _check_size(body)
    try:
        return msgspec.json.decode(body.removeprefix(b"\xef\xbb\xbf"))
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise RequestError("body", f"it is not valid JSON: {error}") from None


async def _read_as_it_comes(http: web.Request, most: int, claim: Claim) -> bytes:
    """aiohttp says nothing of a bad chunk in the middle of a body. To us it looks like a client that has stalled."""
    chunks, size = [], 0
    while not http.content.at_eof():
        try:
            reading = http.content.readany()
            chunk = await (reading if http.content.is_eof() else asyncio.wait_for(reading, MAX_BODY_SILENCE_SECONDS))
        except TimeoutError:
            raise RequestError("body", f"{_MISMATCH}, or it stopped for {MAX_BODY_SILENCE_SECONDS} s") from None
        size = _count(chunk, size, most, claim)
        chunks.append(chunk)
    return b"".join(chunks)


async def _inflate(packed: bytes, most: int, claim: Claim) -> bytes:
    """A little at a time, with a turn for the others in between."""
    inflater, chunks, size = zlib.decompressobj(_GZIP_OR_ZLIB), [], 0
    with contextlib.suppress(zlib.error):
        for start in range(0, len(packed), _PACKED_BYTES_AT_ONCE):
            if inflater.eof:
                break
            chunks.append(inflater.decompress(packed[start : start + _PACKED_BYTES_AT_ONCE]))
            size = _count(chunks[-1], size, most, claim)
            await asyncio.sleep(0)
        else:
            if inflater.eof and not inflater.unused_data:
                return b"".join(chunks)
    raise RequestError("body", "it does not match its Content-Encoding")


def _count(chunk: bytes, size: int, most: int, claim: Claim) -> int:
    """Return the size with the chunk."""
    if (size := size + len(chunk)) > most:
        raise TooLarge(most)
    if size > _LARGE_BODY_BYTES:
        claim.grow(len(chunk))
    return size


def _check_size(body: bytes) -> None:
    """Three bytes of JSON can become a hundred of Python, so values are counted before any is built."""
    if len(body) <= MAX_JSON_STRUCTURES and body.count(b"[") + body.count(b"{") <= MAX_JSON_DEPTH:
        return
    outside = bytearray()
    for quotes, stretch in _outside_strings(body):
        outside += stretch
        if quotes // 2 > MAX_JSON_STRUCTURES:
            break
    if quotes // 2 + outside.count(b"[") + outside.count(b"{") > MAX_JSON_STRUCTURES:
        raise RequestError("body", f"it has more than {MAX_JSON_STRUCTURES} strings, arrays and objects")
    if outside.count(b",") >= MAX_JSON_ITEMS:
        raise RequestError("body", f"its arrays and objects have more than {MAX_JSON_ITEMS} entries")
    steps = memoryview(outside.translate(_STEPS, _NOT_BRACKETS)[: 2 * MAX_JSON_STRUCTURES]).cast("b")
    if max(itertools.accumulate(steps), default=0) > MAX_JSON_DEPTH:
        raise RequestError("body", f"its arrays and objects nest more than {MAX_JSON_DEPTH} deep")


def _outside_strings(body: bytes) -> Iterator[tuple[int, bytes]]:
    """For each stretch of it: the quotes so far that open or close a string, and what no string holds."""
    start = quotes = 0
    while start < len(body):
        stretch = body[start : start + _SCANNED_BYTES_AT_ONCE]
        if b"\\" in stretch:
            stretch = stretch.replace(b"\\\\", b"")
            start += stretch.endswith(b"\\")  # Past the byte that it escapes.
            stretch = stretch.replace(b'\\"', b"")
        between = stretch.split(b'"')
        outside = b"".join(between[quotes % 2 :: 2])
        start, quotes = start + _SCANNED_BYTES_AT_ONCE, quotes + len(between) - 1
        yield quotes, outside
