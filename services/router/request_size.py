"""How large a request is. Protobuf finds a size by serializing, which for 80 MiB of images holds up every stream."""

from typing import NamedTuple

from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet

from ..protocol.inference_pb2 import GenerateRequest, TokenizeRequest

_MOST_BYTES_AT_ONCE = 1 << 20


class Size(NamedTuple):
    images: int
    rest: int


def size_of(request: GenerateRequest | TokenizeRequest) -> Size:
    """In bytes, to within a few for each part of a message."""
    parts = [part for message in request.messages for part in message.parts]
    images = sum(len(part.image) + len(part.image_url) for part in parts)
    if images <= _MOST_BYTES_AT_ONCE or any(map(UnknownFieldSet, (request, *request.messages))):
        return Size(images, request.ByteSize() - images)
    around_parts = _size_without(request, "messages") + sum(_size_without(each, "parts") for each in request.messages)
    return Size(images, around_parts + sum(part.ByteSize() for part in parts) - images)


def _size_without(message: Message, name: str) -> int:
    return type(message)(
        **{field.name: value for field, value in message.ListFields() if field.name != name}
    ).ByteSize()
