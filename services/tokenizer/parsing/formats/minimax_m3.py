"""MiniMax M3's calls, in which an argument is an element with its key as its name, and may hold more elements.

Every tag follows the token ]<]minimax[>[. Without it, a call reads <invoke name="f"><k><item>v</item></k></invoke>.
Only the schema tells 12 from "12", and an empty list from an empty string.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...grammars.lark import ANY_TEXT, Lark, literal
from ...messages.json_text import dump
from ..calls import Calls
from ..reader import Malformed, Reader, Reading
from .base import Call, CallFormat, Function, Inexpressible
from .literals import as_json, string_part
from .nested_values import NestedValues, times
from .parameters import Parameters, raw_string_grammar

_TOKEN = "]<]minimax[>["
_TAG, _END_TAG = _TOKEN + "<", _TOKEN + "</"
_INVOKE, _INVOKE_END, _CLOSE = f'{_TAG}invoke name="', f"{_END_TAG}invoke>", f"{_END_TAG}tool_call>"
_ITEM = "item"
_NAME = re.compile(r"[^<>\n]*")


@dataclass
class _Open:
    """An element that holds elements."""

    end: str
    schema: Any
    is_list: bool = False
    is_empty: bool = True


class MiniMaxM3(CallFormat):
    opener = _TAG + "tool_call>"
    markers = (_TOKEN, "<tool_call>", "</tool_call>")

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        while True:
            yield from reader.expect(_INVOKE)
            name = (yield from _read_name(reader)).removesuffix('"')
            reader.commit()
            calls.open(name)
            yield from _read_arguments(reader, calls, Parameters.of(calls, name))
            calls.close()
            if (yield from reader.take_word(_CLOSE)):
                return

    def grammar(self, lark: Lark, functions: Sequence[Function], several: bool) -> str:
        call = lark.rule(" | ".join(_call_grammar(lark, function) for function in functions))
        return rf'"\n" ({call} "\n"){"+" * several} {lark.marker(_CLOSE)}'

    def write(self, calls: Sequence[Call]) -> str:
        lines = (f'{_INVOKE}{name}">{_write(arguments)}{_INVOKE_END}' for name, arguments in calls)
        return "\n".join([self.opener, *lines, _CLOSE])


def _write(value: Any) -> str:
    if not isinstance(value, dict | list):
        return value if isinstance(value, str) else dump(value)
    children = value.items() if isinstance(value, dict) else ((_ITEM, each) for each in value)
    return "".join(f"{_TAG}{key}>{_write(each)}{_END_TAG}{key}>" for key, each in children)


def _read_name(reader: Reader) -> Reading[str]:
    if not ((name := (yield from reader.run(_NAME))).strip('"') and (yield from reader.take(">"))):
        raise Malformed
    return name


def _read_arguments(reader: Reader, calls: Calls, parameters: Parameters) -> Reading[None]:
    """It keeps its own stack, since a model may nest more deeply than Python can recurse."""

    def send(text: str) -> None:
        reader.commit()
        calls.add(text)

    send("{")
    stack = [_Open(_INVOKE_END, parameters.root)]
    while stack:
        if (yield from reader.take_word((parent := stack[-1]).end)):
            send("]" if stack.pop().is_list else "}")
            continue
        yield from reader.expect(_TAG)
        if (key := (yield from _read_name(reader))).startswith("/"):
            raise Malformed
        send(", " * (not parent.is_empty) + f"{dump(key)}: " * (not parent.is_list))
        schema, end = parameters.child(parent.schema, None if parent.is_list else key), f"{_END_TAG}{key}>"
        parent.is_empty, kinds = False, parameters.kinds_in(schema)
        if (yield from reader.faces(_TAG)) and not (yield from reader.faces(_END_TAG)):
            is_list = kinds & {"object", "array"} != {"object"} and (yield from reader.faces(f"{_TAG}{_ITEM}>"))
            stack.append(_Open(end, schema, is_list))
            send("[" if is_list else "{")
        elif kinds <= {"string"}:
            send('"')
            yield from reader.find((end,), lambda text: calls.add(string_part(text)))
            yield from reader.expect(end)
            send('"')
        else:
            text = yield from reader.text_of(reader.find((end,)))
            yield from reader.expect(end)
            empty = "[]" if "array" in kinds else "{}" if "object" in kinds else ""
            send(as_json(text, kinds) if text or "string" in kinds or not empty else empty)


def _call_grammar(lark: Lark, function: Function) -> str:
    head = lark.marker(f'{_INVOKE}{function.name}">')
    if function.schema is None and not lark.is_token(_TOKEN):
        return f"{head} {lark.value_through(_INVOKE_END)}"
    if function.schema is None:
        tag = lark.terminal(f'{ANY_TEXT} & ~("</invoke>" {ANY_TEXT})')
        return f"{head} ({lark.marker(_TOKEN)} {tag})* {lark.marker(_INVOKE_END)}"
    if not (arguments := _Elements(lark, function, _TOKEN).object(function.schema)):
        raise Inexpressible(function, ", and at every level give a value one type, with no pattern or format")
    return f'{head} {arguments} "</invoke>"'


class _Elements(NestedValues):
    """Each expression for a value ends with the token that starts the next tag, since that is where a string ends."""

    def _object_of(self, properties: Parameters, values: dict[str, str]) -> str:
        members = (
            f"({self._element(key, each)}){'?' * (not properties.is_required(key))}" for key, each in values.items()
        )
        return " ".join([self._lark.marker(_TOKEN), *members])

    def _list_of(self, item: str, least: int, most: int | None) -> str:
        return f"{self._lark.marker(_TOKEN)} {times(self._element(_ITEM, item), least, most)}"

    def _string_of(self, schema: dict[str, Any]) -> str:
        return raw_string_grammar(self._lark, schema, _TOKEN)

    def _json(self, schema: dict[str, Any]) -> str:
        return f"{super()._json(schema)} {self._lark.marker(_TOKEN)}"

    def _one_of(self, schema: dict[str, Any], forms: list[str]) -> str:
        """The text does not show which of two types a value has, unless one is null."""
        are_null = [each.get("type") == "null" for each in self._parameters.alternatives(schema)]
        return " | ".join(forms) if all(forms) and are_null.count(False) <= 1 else ""

    def _element(self, key: str, value: str) -> str:
        return f"{literal(f'<{key}>')} {value} {literal(f'</{key}>')} {self._lark.marker(_TOKEN)}"
