"""A function's parameters, for the formats that write arguments one by one and not as a JSON object."""

import re
from collections.abc import Iterator
from typing import Any

from ...grammars.keywords import typed, values_of
from ...grammars.lark import INPUT_GRAMMAR, Lark
from ...grammars.simplifier import DEFINED
from ...messages.json_text import kind_of_value, load, load_object
from ..calls import Calls
from .base import Function

WORD_KEY = r"[\w.$@-]+"  # What can be written without quotes before a colon or an equals sign.
_DEFINITIONS = {"$defs", "definitions"}
_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment", "$schema"}
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_REFERENCE = re.compile(r"#/(\$defs|definitions)/([^/~%]+)")


def keywords_of(schema: dict[str, Any]) -> set[str]:
    """Those that constrain a value."""
    return schema.keys() - _NOTES


class Parameters:
    """A function's schema, which may be any JSON object: nothing has checked it. For a grammar, it is simplified."""

    def __init__(self, schema: dict[str, Any], is_forced: bool = True) -> None:
        """`is_forced`: a grammar holds the call to the schema."""
        self.root, self.is_forced = schema, is_forced
        self.schemas: dict[str, Any] = typed(self.resolve(schema).get("properties"), dict)

    @classmethod
    def of(cls, calls: Calls, name: str) -> "Parameters":
        """A tool that the request does not have has no parameters."""
        if (tool := calls.tools.get(name)) and tool.strict:
            return cls(load(tool.parameters or "{}"))  # It is simplified, and may be deeper than a request's can.
        return cls(load_object("tools", tool.parameters if tool else ""), is_forced=False)

    def inner(self, schema: dict[str, Any]) -> "Parameters":
        """The properties of an object among the arguments."""
        return Parameters(schema | {"$defs": self.root.get("$defs", {})})

    def is_required(self, key: str) -> bool:
        return key in self.root.get("required", ())

    def free_kinds(self, key: str) -> set[str]:
        """The types to convert a value to. There are none if a grammar has already made it fit."""
        return set() if self.is_forced else self.kinds(key)

    def kinds(self, key: str) -> set[str]:
        return self.kinds_in(self.schemas.get(key, self.root.get("additionalProperties")))

    def kinds_in(self, value: Any) -> set[str]:
        """The JSON types that a value's schema mentions."""
        kinds = set[str]()
        for schema in self._mentioned(value):
            types = typed(schema.get("type"), list) or [schema.get("type")]
            kinds |= {"number" if each == "integer" else each for each in types if isinstance(each, str)}
            kinds |= set(map(kind_of_value, values_of(schema)))
            kinds |= {"null"} if schema.get("nullable") is True and kinds else set()
        return kinds

    def child(self, parent: Any, key: str | None) -> dict[str, Any]:
        """All that a value's schema says of one of its properties, or with no key, of its items."""
        children = []
        for schema in self._mentioned(parent):
            listed = typed(schema.get("properties"), dict)
            children.append(schema.get("items") if key is None else listed.get(key, schema.get("additionalProperties")))
        return {"anyOf": children}

    def are_independent(self, key_pattern: str) -> bool:
        """Whether arguments fit the schema once each fits its own and the required ones are there, with such keys."""
        root, required = self.root, self.root.get("required", [])
        return (
            root.keys() <= _OBJECT_KEYWORDS | _DEFINITIONS | _NOTES
            and (bool(self.schemas) or root.get("properties") == {} or root.get("additionalProperties") is False)
            and isinstance(required, list)
            and all(isinstance(key, str) and key in self.schemas for key in required)
            and all(re.fullmatch(key_pattern, key) for key in self.schemas)
            and all(isinstance(each, dict) for each in self.schemas.values())
        )

    def alternatives(self, schema: Any) -> list[dict[str, Any]]:
        """The schemas of which a value must fit one."""
        schema = self.resolve(schema)
        if keywords_of(schema) == {"anyOf"}:
            return [self.resolve(each) for each in typed(schema["anyOf"], list)]
        if schema.get("type") in (["string", "null"], ["null", "string"]) and not values_of(schema):
            return [schema | {"type": "string"}, {"type": "null"}]
        return [schema]

    def raw_forms(self, schema: Any, end: str) -> list[dict[str, Any]]:
        """The alternatives of a value that a grammar can let the model write raw. With none, it must write JSON."""
        forms = self.alternatives(schema)
        return forms if all(is_raw(form, end) for form in forms) else []

    def json_grammar(self, lark: Lark, schema: Any, function: Function) -> str:
        """An expression for one of the arguments, or a part of one, as JSON."""
        schema = typed(schema, dict)
        return lark.json(schema | self._definitions_for(schema), function.field, function.leniency)

    def python_grammar(self, lark: Lark, schema: Any, function: Function) -> str:
        """Like `json_grammar`, but a value that may be any boolean, or null, may also be Python's word for that."""
        types = [form.get("type") for form in self.alternatives(schema) if keywords_of(form) == {"type"}]
        words = ['"True"', '"False"'] * ("boolean" in types) + ['"None"'] * ("null" in types)
        return f"({' | '.join([self.json_grammar(lark, schema, function), *words])})"

    def listed_grammar(self, lark: Lark, members: dict[str, str], comma: str) -> str:
        """An expression for the members in their order, with the comma between those that are written."""
        starts, rest = ['""'], ""
        for key, member in reversed(members.items()):
            is_required, member = self.is_required(key), lark.rule(member)
            starts = [f"{member} {rest}", *([] if is_required else starts)]
            rest = lark.rule(f"({comma} {member}){'?' * (not is_required)} {rest}")
        return lark.rule(" | ".join(starts))

    def _mentioned(self, value: Any) -> Iterator[dict[str, Any]]:
        """A schema, and those that it applies to the same value."""
        seen, waiting = set[int](), [value]
        while waiting:
            if isinstance(schema := waiting.pop(), dict) and id(schema) not in seen:
                seen.add(id(schema))
                yield schema
                waiting.append(self._target(schema))
                for keyword in ("anyOf", "oneOf", "allOf"):
                    waiting += typed(schema.get(keyword), list)

    def _definitions_for(self, schema: dict[str, Any]) -> dict[str, Any]:
        """Only the definitions that the schema refers to, since each value is compiled on its own."""
        defined, needed, waiting = self.root.get("$defs", {}), {}, list(_references(schema))
        while waiting:
            if (name := waiting.pop().removeprefix(DEFINED)) in defined and name not in needed:
                needed[name] = defined[name]
                waiting += _references(defined[name])
        return {"$defs": needed} if needed else {}

    def resolve(self, schema: Any) -> dict[str, Any]:
        """What a schema refers to, if that is all that it does."""
        own: dict[str, Any] = typed(schema, dict)
        return (self._target(own) or own) if own.keys() - _NOTES - _DEFINITIONS == {"$ref"} else own

    def _target(self, schema: dict[str, Any]) -> dict[str, Any] | None:
        match = _REFERENCE.fullmatch(typed(schema.get("$ref"), str))
        target = typed(self.root.get(match[1]), dict).get(match[2]) if match else None
        return target if isinstance(target, dict) else None


def is_raw(schema: dict[str, Any], end: str) -> bool:
    """Whether it is null, or a string that a grammar can hold to it without quotes and escapes."""
    keywords = keywords_of(schema)
    if values := values_of(schema):
        is_text = all(isinstance(value, str) and end not in value + end[:-1] for value in values)
        return is_text and len(keywords - {"type"}) == 1 and schema.get("type", "string") == "string"
    if schema.get("type") == "null":
        return keywords == {"type"}
    least, most = schema.get("minLength", 0), schema.get("maxLength", 1 << 31)
    is_bounded = type(least) is type(most) is int and 0 <= least <= most
    return (
        schema.get("type") == "string" and keywords <= {"type", "minLength", "maxLength", INPUT_GRAMMAR} and is_bounded
    )


def raw_string_grammar(lark: Lark, schema: dict[str, Any], end: str) -> str:
    """An expression for a string that `is_raw`, and the `end` after it."""
    if INPUT_GRAMMAR in schema:
        return lark.input_through(schema, end)
    if values := values_of(schema):
        return f"({' | '.join(lark.marker(value + end) for value in values)})"
    return lark.value_through(end, schema.get("minLength", 0), schema.get("maxLength"))


def _references(schema: Any) -> Iterator[str]:
    waiting = [schema]
    while waiting:
        if isinstance(value := waiting.pop(), dict):
            if isinstance(value.get("$ref"), str):
                yield value["$ref"]
            waiting += value.values()
        elif isinstance(value, list):
            waiting += value
