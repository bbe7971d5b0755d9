"""Typed reading of config.json, without transformers, whose import takes seconds."""

import math
from typing import Any, TypeVar, cast, get_args, get_origin

from ...common.errors import Diagnosis, quoted

T = TypeVar("T")
REQUIRED: Any = object()
# Fixes, for a variant that a family's own code lacks.
TRY_TRANSFORMERS = "try --model-impl transformers"
TRY_TEXT_ALONE = f"{TRY_TRANSFORMERS}, which serves text and no images"
_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}


def convert(value: Any, kind: Any) -> Any:
    """A JSON value as one of `_KINDS`, or a list or dict of them. Some writers spell 4096 as 4096.0."""
    if type(value) is kind:
        return value
    outer = get_origin(kind) or kind
    if outer is int and type(value) is float and value.is_integer():
        return int(value)
    if outer is float and type(value) is int and abs(value) < 1e300:
        return float(value)
    if kind is not Any and type(value) is not outer:
        raise ValueError(f"expected {_KINDS[outer]}, not {quoted(value)}")
    if outer is list:
        return [convert(each, get_args(kind)[0]) for each in value]
    if outer is dict:
        return {key: convert(each, get_args(kind)[1]) for key, each in value.items()}
    return value


class Config:
    """A JSON object. A key that is null counts as absent, unless a reader says otherwise."""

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
            return cast(T, convert(value, kind))
        except ValueError as error:
            raise self.wrong(key, f"it is {quoted(value)}: {error}") from None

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
        """For the keys where transformers tells null from absent."""
        return None if key in self.values and self.values[key] is None else self.size(key, default)

    def with_defaults(self, defaults: dict[str, Any]) -> "Config":
        missing = {key: value for key, value in defaults.items() if self.values.get(key) is None}
        return Config(self.values | missing, self._filename, self._prefix)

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
