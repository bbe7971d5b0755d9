"""<minimax:tool_call><invoke name="f"><parameter name="k">v</parameter></invoke></minimax:tool_call>

A block may hold several calls. Strings are written raw and the rest as JSON, so only the schema tells 12 from "12".
Nothing is escaped either, so only what follows a </parameter> tells whether it ends a value or is part of it.
"""

import re
from collections.abc import Container, Sequence
from typing import Any

from ...grammars.lark import Lark, literal
from ...messages.json_text import dump, kind_of, load, load_object
from ..calls import Calls
from ..reader import Malformed, Reader, Reading, Sink
from .base import CallFormat, Function, Inexpressible
from .raw_values import Parameters, as_json

_OPEN, _CLOSE, _VALUE_END = "<minimax:tool_call>", "</minimax:tool_call>", "</parameter>"
_VALUE_START = "<parameter name="
_NEXT_TAG = "\n<"  # Under a grammar, a value ends at the first `_VALUE_END` that has this after it.
_NAME = re.compile(r"[^<>\n]*")


class MiniMaxM2(CallFormat):
    opener = _OPEN
    markers = (_OPEN, _CLOSE)

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from _read_call(reader, calls)
        while not (yield from reader.take_word(_CLOSE)):
            yield from _read_call(reader, calls)

    def grammar(self, lark: Lark, functions: Sequence[Function], several: bool) -> str:
        call = lark.rule(" | ".join(_call_grammar(lark, function) for function in functions))
        return rf'"\n" {call}{"+" * several} {lark.marker(_CLOSE)}'

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        lines = []
        for name, arguments in calls:
            values = {key: value if isinstance(value, str) else dump(value) for key, value in arguments.items()}
            lines += [
                _tag("invoke", name),
                *(_tag("parameter", k) + v + _VALUE_END for k, v in values.items()),
                "</invoke>",
            ]
        return "\n".join([_OPEN, *lines, _CLOSE])


def _tag(kind: str, name: str) -> str:
    return f'<{kind} name="{name}">'


def _read_tag(reader: Reader, kind: str) -> Reading[str]:
    yield from reader.expect(f"<{kind} name=")
    name = yield from _read_name(reader)
    if not name or not (yield from reader.take(">")):
        raise Malformed
    return name


def _read_name(reader: Reader) -> Reading[str]:
    return (yield from reader.run(_NAME)).strip().strip("\"'")


def _read_call(reader: Reader, calls: Calls) -> Reading[None]:
    name = yield from _read_tag(reader, "invoke")
    tool = calls.tools.get(name)
    is_forced, text = (tool.strict, tool.parameters) if tool else (False, "")
    # A forced call's schema is simplified, and may then be nested more deeply than a request's can.
    parameters = Parameters(load(text or "{}") if is_forced else load_object("tools", text), _VALUE_END + _NEXT_TAG)
    keys = None if is_forced else parameters.schemas
    reader.commit()
    calls.open(name)
    calls.add("{")
    comma = ""
    while not (yield from reader.take_word("</invoke>")):
        key = yield from _read_tag(reader, "parameter")
        head, comma = f"{comma}{dump(key)}: ", ", "
        kinds = parameters.kinds(key)
        if is_forced and parameters.raw_forms(key) is None:
            value = yield from reader.json_value()
            if not kind_of(value):
                raise Malformed
        elif kinds <= {"string"}:
            reader.commit()
            calls.add(head + '"')
            yield from _read_raw(reader, keys, lambda text: calls.add(dump(text)[1:-1]))
            head, value = "", '"'
        else:
            value = as_json((yield from reader.text_of(_read_raw(reader, keys))), kinds)
        yield from reader.expect(_VALUE_END)
        reader.commit()
        calls.add(head + value)
    reader.commit()
    calls.add("}")
    calls.close()


def _read_raw(reader: Reader, keys: Container[str] | None, sink: Sink | None = None) -> Reading[None]:
    """Up to the tag that ends a value. `keys` are the tool's parameters, or None if a grammar holds the call."""
    has_own_tag = may_have_ended = False
    while marker := (yield from reader.find((_VALUE_END, _VALUE_START), sink)):
        if marker == _VALUE_END and (yield from reader.look_ahead(_ends_value(reader, keys, has_own_tag))):
            return
        yield from reader.take(marker)
        if (
            marker == _VALUE_START
            and may_have_ended
            and keys
            and (yield from reader.look_ahead(_read_name(reader))) in keys
        ):
            raise Malformed  # Something stood between two parameters. The first must not swallow the second.
        has_own_tag, may_have_ended = marker == _VALUE_START, marker == _VALUE_END and not has_own_tag


def _ends_value(reader: Reader, keys: Container[str] | None, has_own_tag: bool) -> Reading[bool]:
    """`has_own_tag`: the value has opened a <parameter> itself, as XML may, so the next one may also be its own."""
    yield from reader.take(_VALUE_END)
    if keys is None:
        return (yield from reader.faces(_NEXT_TAG))
    yield from reader.spaces()
    if has_own_tag and (yield from reader.take(_VALUE_START)):
        return (yield from _read_name(reader)) in keys
    for tag in (_VALUE_START, "</invoke>", _CLOSE):
        if (yield from reader.faces(tag)):
            return True
    return False


def _call_grammar(lark: Lark, function: Function) -> str:
    """The lexer never backs up, so each part takes the "<" of the next tag, by which a value is seen to end."""
    end = _VALUE_END + _NEXT_TAG
    if function.schema is None:
        members = [rf'(/parameter name="[\w.-]+">/ {lark.text_through(end)})*']
    else:
        parameters = Parameters(function.schema, end)
        if not parameters.are_independent():
            raise Inexpressible(function)
        members = [
            f"({literal(_tag('parameter', key)[1:])} ({parameters.grammar(lark, key, function)}))"
            + "?" * (key not in function.schema.get("required", ()))
            for key in parameters.schemas
        ]
    return " ".join([literal(_tag("invoke", function.name) + _NEXT_TAG), *members, literal("/invoke>\n")])
