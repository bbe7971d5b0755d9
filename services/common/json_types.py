"""Checks the type of a value from a config file or a flag's JSON, with msgspec."""

import contextlib
from typing import Any

import msgspec

from .errors import quoted


def convert(value: Any, kind: Any, wanted: str, name: str = "it") -> Any:
    """Return `value` as a `kind`, or raise a ValueError that says it must be `wanted`, such as "a whole number".

    Some programs write 4096 as 4096.0, so that counts as an int. A number in quotes does not.
    """
    for form in (value, _with_ints(value)):
        with contextlib.suppress(msgspec.ValidationError):
            return msgspec.convert(form, kind)
    raise ValueError(f"{name} is {quoted(value)}, and must be {wanted}")


def _with_ints(value: Any) -> Any:
    """Whole floats become ints: the value itself, or the items directly in it."""
    if isinstance(value, list):
        return [_as_int(each) for each in value]
    if isinstance(value, dict):
        return {key: _as_int(each) for key, each in value.items()}
    return _as_int(value)


def _as_int(value: Any) -> Any:
    return int(value) if isinstance(value, float) and value.is_integer() else value
