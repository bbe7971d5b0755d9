"""Puts a body's values into protobuf messages."""

from typing import Any

import msgspec

from ....common.errors import RequestError
from ..reading.json_types import Json


def as_text(value: Json | str | None) -> str | None:
    return msgspec.json.encode(value).decode() if isinstance(value, dict) else value


def set_field(message: Any, name: str, value: Any, alias: str = "") -> None:
    """Set a protobuf field, unless the value is None. `alias` is the client's name for it, if that differs."""
    try:
        if isinstance(value, list):
            getattr(message, name).extend(value)
        elif isinstance(value, dict):
            getattr(message, name).update(value)
        elif value is not None:
            setattr(message, name, value)
    except (ValueError, OverflowError):
        raise RequestError(alias or name, "it holds a number that is out of range") from None
