"""Reads the input, which has one request on each line."""

import io
import json
import os
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import msgspec

from ...common.errors import quoted
from ...common.requests.limits import MAX_REQUEST_BYTES

CustomId = str | int
Body = dict[str, msgspec.Raw]  # The router reads the values, so they are only passed on.

_BLANKS = " \t\n\xa0\ufeff"  # Files that were joined may have a byte-order mark on any line.


class Request(NamedTuple):
    line: int
    custom_id: CustomId
    url: str
    body: Body
    text: bytes


class BadLine(NamedTuple):
    line: int
    custom_id: CustomId | None
    reason: str


class _Identified(msgspec.Struct):
    custom_id: CustomId


class _Line(_Identified):
    url: str
    body: Body
    method: str = "POST"


def read_requests(file: BinaryIO) -> Iterator[Request | BadLine]:
    """Read `file` from its start. Empty lines are skipped, but counted, so that line numbers match an editor's."""
    encoding = json.detect_encoding(os.pread(file.fileno(), 4, 0))
    with open(file.fileno(), encoding=encoding, errors="surrogateescape", closefd=False) as text:
        text.seek(0)
        for number, line in enumerate(_lines(text), 1):
            if line is None:
                yield BadLine(number, None, f"it is over the limit of {MAX_REQUEST_BYTES >> 20} MiB")
            elif line := line.strip(_BLANKS):
                yield _parse(number, line)


def _lines(text: io.TextIOBase) -> Iterator[str | None]:
    """A line that is too long is never held whole, and gives None."""

    def is_cut(line: str) -> bool:
        return len(line) == MAX_REQUEST_BYTES and not line.endswith("\n")

    while line := text.readline(MAX_REQUEST_BYTES):
        yield None if is_cut(line) else line
        while is_cut(line):
            line = text.readline(MAX_REQUEST_BYTES)


def _parse(number: int, line: str) -> Request | BadLine:
    try:
        text = line.encode()
        given = msgspec.json.decode(text, type=_Line)
    except UnicodeEncodeError as error:
        return BadLine(number, _id_in(line), f"it is not UTF-8, at column {error.start + 1}; save the file as UTF-8")
    except msgspec.ValidationError as error:
        return BadLine(number, _id_in(line), f"it must be an object with custom_id, url and body: {error}")
    except (msgspec.DecodeError, RecursionError) as error:
        return BadLine(number, None, f"it is not valid JSON: {error}")
    if given.method.upper() != "POST":
        return BadLine(number, given.custom_id, f"method: it must be POST, not {quoted(given.method)}")
    return Request(number, given.custom_id, given.url, given.body, text)


def _id_in(line: str) -> CustomId | None:
    try:
        return msgspec.json.decode(line.encode(errors="replace"), type=_Identified).custom_id
    except (msgspec.DecodeError, RecursionError):
        return None
