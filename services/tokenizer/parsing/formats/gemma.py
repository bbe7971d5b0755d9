"""<|tool_call>call:f{k:<|"|>v<|"|>,n:1}<tool_call|>, once for each call. Keys are bare, and strings are raw."""

import re
from collections.abc import Sequence
from typing import Any

from ...grammars.lark import Lark, literal
from ...messages.json_text import dump
from ..calls import Calls
from ..reader import Malformed, Reader, Reading
from .base import Call, CallFormat, Function
from .json_calls import arguments_grammar
from .literals import Literals
from .nested_values import NestedValues, times
from .parameters import Parameters, raw_string_grammar

_CALL = "call:"
_NAME = re.compile(r"[^<>{}\n]*")


class Gemma(CallFormat):
    def __init__(self, opener: str, closer: str, quote: str) -> None:
        self.opener, self._closer, self._quote = self.markers = (opener, closer, quote)

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from reader.expect(_CALL)
        if not (name := (yield from reader.run(_NAME)).strip()):
            raise Malformed
        yield from reader.expect("{")
        calls.open(name)
        literals = Literals(reader, calls.add, self._quote)
        yield from literals.read_arguments(":", "}", Parameters.of(calls, name).free_kinds)
        calls.close()
        yield from reader.expect(self._closer)

    def grammar(self, lark: Lark, functions: Sequence[Function], several: bool) -> str:
        calls = (f"{literal(_CALL + each.name)} {self._arguments_grammar(lark, each)}" for each in functions)
        return self.repeated(lark, lark.rule(" | ".join(calls)), "", several)

    def write(self, calls: Sequence[Call]) -> str:
        return "".join(f"{self.opener}{_CALL}{name}{self._write(each)}{self._closer}" for name, each in calls)

    def _write(self, value: Any) -> str:
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{self._write(value[key])}" for key in sorted(value, key=str.lower)) + "}"
        if isinstance(value, list):
            return "[" + ",".join(map(self._write, value)) + "]"
        return self._quote + value + self._quote if isinstance(value, str) else dump(value)

    def _arguments_grammar(self, lark: Lark, function: Function) -> str:
        if function.schema is None and lark.is_token(self._quote):  # No text matches a token.
            return f'"{{" ({lark.text_through(self._quote)})* {lark.text_through(self._closer)}'
        if function.schema is None:
            return '"{" ' + lark.value_through("}" + self._closer)
        own = _Values(lark, function, self._quote).object(function.schema)
        return f"{own or arguments_grammar(lark, function)} {lark.marker(self._closer)}"


class _Values(NestedValues):
    """What Gemma's own syntax cannot be held to is written as JSON, which the parser reads too."""

    def _object_of(self, properties: Parameters, values: dict[str, str]) -> str:
        """The keys are sorted, as the template sorts them."""
        members = {key: f"{literal(key + ':')} {values[key]}" for key in sorted(values, key=str.lower)}
        return f'"{{" {properties.listed_grammar(self._lark, members, literal(","))} "}}"'

    def _list_of(self, item: str, least: int, most: int | None) -> str:
        more = times(f'"," {item}', max(least - 1, 0), most and most - 1)
        return f'"[" ({item} {more}){"?" * (not least)} "]"'

    def _string_of(self, schema: dict[str, Any]) -> str:
        return f"{self._lark.marker(self._string_end)} {raw_string_grammar(self._lark, schema, self._string_end)}"

    def _one_of(self, schema: dict[str, Any], forms: list[str]) -> str:
        return " | ".join(forms) if forms and all(forms) else self._json(schema)
