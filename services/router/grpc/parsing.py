"""Parses a call's message at a bounded cost, because the event loop that parses it also serves every stream."""

from collections.abc import Iterator
from typing import TypeVar

from google.protobuf.descriptor import Descriptor
from google.protobuf.message import DecodeError, Message

from ...common.errors import RequestError
from ...common.requests.limits import MAX_PROTOBUF_FIELDS

M = TypeVar("M", bound=Message)

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def parse(kind: type[M], wire: bytes) -> M:
    """Two bytes on the wire can become a hundred in memory, so fields are counted before any is built."""
    try:
        if len(wire) > 2 * MAX_PROTOBUF_FIELDS:
            for count, _ in enumerate(_fields(memoryview(wire), kind.DESCRIPTOR)):  # type: ignore[arg-type]
                if count == MAX_PROTOBUF_FIELDS:
                    raise RequestError("request", f"it has more than {MAX_PROTOBUF_FIELDS} fields")
        return kind.FromString(wire)
    except (DecodeError, LookupError):
        raise RequestError("request", f"it is not a valid {kind.DESCRIPTOR.full_name}") from None


def _fields(wire: memoryview, descriptor: Descriptor) -> Iterator[None]:
    """Yield once for each field, at any depth. No message of ours can hold its own kind, so the depth is small."""
    at = 0
    while at < len(wire):
        yield
        tag, at = _varint(wire, at)
        if tag & 7 == _VARINT:
            _, at = _varint(wire, at)
        elif tag & 7 == _DELIMITED:
            length, start = _varint(wire, at)
            at, field = start + length, descriptor.fields_by_number.get(tag >> 3 & 0x1FFFFFFF)
            if field and field.message_type:
                yield from _fields(wire[start:at], field.message_type)
        else:
            at += _FIXED_BYTES[tag & 7]


def _varint(wire: memoryview, at: int) -> tuple[int, int]:
    value = 0
    for index in range(10):
        value |= (wire[at + index] & 0x7F) << 7 * index
        if wire[at + index] < 0x80:
            return value, at + index + 1
    raise DecodeError
