"""Arguments that are written one by one, with strings unquoted and a marker after each."""

import re
from collections.abc import Iterator
from typing import Any

from ...grammars.keywords import typed, values_of
from ...grammars.lark import Lark, literal
from ...grammars.simplifier import DEFINED
from ...messages.json_text import dump, escape_controls, kind_of, kind_of_value
from .base import Function

_DEFINITIONS = {"$defs", "definitions"}
_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_REFERENCE = re.compile(r"#/(\$defs|definitions)/([^/~%]+)")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}


def as_json(text: str, kinds: set[str]) -> str:
    """A value that is none of the kinds stays a string, so that nothing is lost."""
    value = escape_controls(text.strip())
    if "string" not in kinds:
        value = _PYTHON_WORDS.get(value, value)
    kind = kind_of(value)
    return value if kind and (kind in kinds - {"string"} or "string" not in kinds) else dump(text)


class Parameters:
    """A function's schema, which may be any JSON object: nothing has checked it. For a grammar, it is simplified."""

    def __init__(self, schema: dict[str, Any], end: str) -> None:
        self._root, self._end = schema, end
        self.schemas: dict[str, Any] = typed(self._resolve(schema).get("properties"), dict)

    def kinds(self, key: str) -> set[str]:
        """The JSON types that the schema mentions for a value."""
        kinds, seen, waiting = set[str](), set[int](), [self.schemas.get(key, self._root.get("additionalProperties"))]
        while waiting:
            if not isinstance(schema := waiting.pop(), dict) or id(schema) in seen:
                continue
            seen.add(id(schema))
            types = typed(schema.get("type"), list) or [schema.get("type")]
            kinds |= {"number" if each == "integer" else each for each in types if isinstance(each, str)}
            kinds |= set(map(kind_of_value, values_of(schema)))
            kinds |= {"null"} if schema.get("nullable") is True and kinds else set()
            waiting.append(self._target(schema))
            for keyword in ("anyOf", "oneOf", "allOf"):
                waiting += typed(schema.get(keyword), list)
        return kinds

    def are_independent(self) -> bool:
        """Whether arguments fit the schema as soon as each fits its own, and the required ones are there."""
        root, required = self._root, self._root.get("required", [])
        return (
            root.keys() <= _OBJECT_KEYWORDS | _DEFINITIONS | _NOTES
            and (bool(self.schemas) or root.get("properties") == {} or root.get("additionalProperties") is False)
            and isinstance(required, list)
            and all(isinstance(key, str) and key in self.schemas for key in required)
            and all(re.fullmatch(r"[^\s<>\"']([^<>\n]*[^\s<>\"'])?", key) for key in self.schemas)
            and all(isinstance(each, dict) for each in self.schemas.values())
        )

    def raw_forms(self, key: str) -> list[dict[str, Any]] | None:
        """The alternatives of a value that a grammar can let the model write raw. With None, it must write JSON."""
        schema = self._resolve(self.schemas.get(key))
        forms = [schema]
        if schema.keys() - _NOTES == {"anyOf"}:
            forms = [self._resolve(each) for each in typed(schema["anyOf"], list)]
        elif schema.get("type") in (["string", "null"], ["null", "string"]) and not values_of(schema):
            forms = [schema | {"type": "string"}, {"type": "null"}]
        return forms if forms and all(map(self._is_raw, forms)) else None

    def grammar(self, lark: Lark, key: str, function: Function) -> str:
        """An expression for a value and the marker after it."""
        if (forms := self.raw_forms(key)) is None:
            schema = self.schemas[key] | self._definitions_for(self.schemas[key])
            return f"{lark.json(schema, function.field, function.leniency)} {literal(self._end)}"
        alternatives = []
        for form in forms:
            if values := ["null"] if form.get("type") == "null" else values_of(form):
                alternatives += [literal(value + self._end) for value in values]
            else:
                alternatives.append(lark.text_through(self._end, form.get("minLength", 0), form.get("maxLength")))
        return " | ".join(alternatives)

    def _definitions_for(self, schema: dict[str, Any]) -> dict[str, Any]:
        """Only the definitions that the schema refers to, since each value is compiled on its own."""
        defined, needed, waiting = self._root.get("$defs", {}), {}, list(_references(schema))
        while waiting:
            if (name := waiting.pop().removeprefix(DEFINED)) in defined and name not in needed:
                needed[name] = defined[name]
                waiting += _references(defined[name])
        return {"$defs": needed} if needed else {}

    def _is_raw(self, schema: dict[str, Any]) -> bool:
        keywords = schema.keys() - _NOTES
        if values := values_of(schema):
            is_text = all(isinstance(value, str) and self._end not in value + self._end[:-1] for value in values)
            return is_text and len(keywords - {"type"}) == 1 and schema.get("type", "string") == "string"
        if schema.get("type") == "null":
            return keywords == {"type"}
        least, most = schema.get("minLength", 0), schema.get("maxLength", 1 << 31)
        is_bounded = type(least) is type(most) is int and 0 <= least <= most
        return schema.get("type") == "string" and keywords <= {"type", "minLength", "maxLength"} and is_bounded

    def _resolve(self, schema: Any) -> dict[str, Any]:
        """What a schema refers to, if that is all that it does."""
        own: dict[str, Any] = typed(schema, dict)
        return (self._target(own) or own) if own.keys() - _NOTES - _DEFINITIONS == {"$ref"} else own

    def _target(self, schema: dict[str, Any]) -> dict[str, Any] | None:
        match = _REFERENCE.fullmatch(typed(schema.get("$ref"), str))
        target = typed(self._root.get(match[1]), dict).get(match[2]) if match else None
        return target if isinstance(target, dict) else None


def _references(schema: Any) -> Iterator[str]:
    waiting = [schema]
    while waiting:
        if isinstance(value := waiting.pop(), dict):
            if isinstance(value.get("$ref"), str):
                yield value["$ref"]
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value
