"""Measures a request. Protobuf's ByteSize serializes it, which with 80 MiB of images would hold up every stream."""

from typing import NamedTuple

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from ...protocol.inference_pb2 import GenerateRequest, TokenizeRequest

_MAX_BYTES_TO_SERIALIZE = 1 << 20


class Size(NamedTuple):
    images: int
    rest: int


def size_of(request: GenerateRequest | TokenizeRequest) -> Size:
    """The size in bytes, which may be a few short for each content part."""
    parts = [part for message in request.messages for part in message.parts]
    images = sum(len(part.image) + len(part.image_url) for part in parts)
    if images <= _MAX_BYTES_TO_SERIALIZE or any(map(UnknownFieldSet, (request, *request.messages))):
        return Size(images, request.ByteSize() - images)
    around_parts = _size_without(request, "messages") + sum(_size_without(each, "parts") for each in request.messages)
    return Size(images, around_parts + sum(part.ByteSize() for part in parts) - images)


def _size_without(message: Message, name: str) -> int:
    return type(message)(
        **{field.name: value for field, value in message.ListFields() if field.name != name}
    ).ByteSize()
