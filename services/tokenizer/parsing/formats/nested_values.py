"""Grammars for the formats whose objects and lists are not written as JSON, which llguidance's schemas need."""

import abc
from typing import Any

from ...grammars.lark import Lark
from ...messages.json_text import dump
from .base import Function
from .parameters import WORD_KEY, Parameters, is_raw, keywords_of

_DEEPEST = 6  # A recursive schema must have an end.


class NestedValues(abc.ABC):
    """Expressions for one function's values. One is empty if the format's syntax cannot be held to its schema."""

    def __init__(self, lark: Lark, function: Function, string_end: str) -> None:
        self._lark, self._function, self._string_end = lark, function, string_end
        self._parameters = Parameters(function.schema or {})
        self._known: dict[tuple[str, int], str] = {}

    def object(self, schema: dict[str, Any], depth: int = 0) -> str:
        if not (inner := self._parameters.inner(schema)).are_independent(WORD_KEY):
            return ""
        values = {key: self._value(each, depth + 1) for key, each in inner.schemas.items()}
        return self._object_of(inner, values) if all(values.values()) else ""

    @abc.abstractmethod
    def _object_of(self, properties: Parameters, values: dict[str, str]) -> str: ...

    @abc.abstractmethod
    def _list_of(self, item: str, least: int, most: int | None) -> str: ...

    @abc.abstractmethod
    def _string_of(self, schema: dict[str, Any]) -> str: ...

    @abc.abstractmethod
    def _one_of(self, schema: dict[str, Any], forms: list[str]) -> str:
        """`forms` has an expression for each of the schema's alternatives."""

    def _json(self, schema: dict[str, Any]) -> str:
        return self._parameters.json_grammar(self._lark, schema, self._function)

    def _value(self, schema: dict[str, Any], depth: int) -> str:
        if (key := (dump(schema), depth)) not in self._known:
            value = self._one_of(schema, [self._form(each, depth) for each in self._parameters.alternatives(schema)])
            self._known[key] = value and self._lark.rule(value)
        return self._known[key]

    def _form(self, schema: dict[str, Any], depth: int) -> str:
        kind = schema.get("type")
        if kind in ("null", "boolean", "integer", "number"):
            return self._json(schema)
        if is_raw(schema, self._string_end):
            return self._string_of(schema)
        if depth < _DEEPEST and kind == "object":
            return self.object(schema, depth)
        return self._list(schema, depth) if depth < _DEEPEST and kind == "array" else ""

    def _list(self, schema: dict[str, Any], depth: int) -> str:
        least, most = schema.get("minItems", 0), schema.get("maxItems")
        has_least = type(least) is int and least >= 0
        is_bounded = has_least and (most is None or (type(most) is int and most >= max(least, 1)))
        is_plain = keywords_of(schema) <= {"type", "items", "minItems", "maxItems"}
        if not (is_bounded and is_plain and isinstance(schema.get("items"), dict)):
            return ""
        item = self._value(schema["items"], depth + 1)
        return item and self._list_of(item, least, most)


def times(expression: str, least: int, most: int | None) -> str:
    return "" if most == 0 else f"({expression}){{{least},{'' if most is None else most}}}"
