"""Typed reading of config.json, without transformers, whose import takes seconds."""

import math
from collections.abc import Mapping
from typing import Any, TypeVar, cast, get_args, get_origin

from ...common.errors import Diagnosis
from ...common.json_types import convert

T = TypeVar("T")
REQUIRED: Any = object()
# What to suggest when a config asks for a variant that the built-in model code lacks.
TRY_TRANSFORMERS = "try --model-impl transformers"
TRY_TEXT_ALONE = f"{TRY_TRANSFORMERS}, which serves text and no images"
# How messages name one value of each type, and several.
_KINDS: dict[Any, tuple[str, str]] = {
    bool: ("true or false", "true or false"),
    int: ("a whole number", "whole numbers"),
    float: ("a number", "numbers"),
    str: ("a string", "strings"),
    list: ("a list", "lists"),
    dict: ("an object", "objects"),
}


def _describe(kind: Any) -> str:
    """For example, list[int] is "a list of whole numbers"."""
    if (outer := get_origin(kind) or kind) not in _KINDS:
        return " or ".join(map(_describe, get_args(kind)))  # A union.
    inner = get_args(kind)[-1] if get_args(kind) else None
    items = _KINDS.get(get_origin(inner) or inner)
    return _KINDS[outer][0] + (f" of {items[1]}" if items else "")


class Config:
    """A JSON object whose errors name the file and the key. A null counts as missing, except in `size_unless_null`."""

    def __init__(self, values: dict[str, Any], filename: str = "config.json", prefix: str = "") -> None:
        self.values, self._filename, self._prefix = values, filename, prefix

    def __bool__(self) -> bool:
        return bool(self.values)

    def get(self, key: str, kind: type[T], default: T = REQUIRED) -> T:
        if (value := self.values.get(key)) is None:
            if default is REQUIRED:
                raise self.wrong(key, "it is missing")
            return default
        try:
            return cast(T, convert(value, kind, _describe(kind)))
        except ValueError as error:
            raise self.wrong(key, str(error)) from None

    def size(self, key: str, default: int = REQUIRED) -> int:
        size = self.get(key, int, default)
        if not 0 < size < 2**31:
            raise self.wrong(key, f"it is {size}, and must be from 1 to {2**31 - 1}")
        return size

    def positive(self, key: str, default: float = REQUIRED) -> float:
        value = self.get(key, float, default)
        if not 0 < value < math.inf:
            raise self.wrong(key, f"it is {value}, and must be a finite number above 0")
        return value

    def size_unless_null(self, key: str, default: int) -> int | None:
        """For keys where transformers treats null as "none" and a missing key as the default."""
        return None if key in self.values and self.values[key] is None else self.size(key, default)

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        missing = {key: value for key, value in defaults.items() if self.values.get(key) is None}
        return Config(self.values | missing, self._filename, self._prefix)

    def with_values(self, **values: Any) -> "Config":
        return Config(self.values | values, self._filename, self._prefix)

    def section(self, key: str) -> "Config":
        return Config(self.get(key, dict[str, Any], {}), self._filename, f"{self._prefix}{key}.")

    def wrong(self, key: str, because: str, fix: str = "") -> Diagnosis:
        again = "" if self._filename.startswith("--") else f", or download {self._filename} again"
        return Diagnosis(
            f"cannot use `{self._prefix}{key}` in {self._filename}",
            where=f"reading {self._filename}",
            because=because,
            fix=fix or f"correct it{again}",
        )
