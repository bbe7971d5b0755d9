"""<minimax:tool_call><invoke name="f"><parameter name="k">v</parameter></invoke></minimax:tool_call>

A block may hold several calls. Strings are written raw and the rest as JSON, so only the schema tells 12 from "12".
"""

import re
from collections.abc import Sequence
from typing import Any

from ...grammars.lark import Lark, literal
from ...json_text import dump, kind_of, load_object
from ..calls import Calls
from ..reader import Malformed, Reader, Reading
from .base import CallFormat, Function, Inexpressible
from .raw_values import Parameters, as_json

_OPEN, _CLOSE, _VALUE_END = "<minimax:tool_call>", "</minimax:tool_call>", "</parameter>"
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
    name = (yield from reader.run(_NAME)).strip().strip("\"'")
    if not name or not (yield from reader.take(">")):
        raise Malformed
    return name


def _read_call(reader: Reader, calls: Calls) -> Reading[None]:
    name = yield from _read_tag(reader, "invoke")
    tool = calls.tools.get(name)
    parameters = Parameters(load_object("tools", tool.parameters) if tool else {}, _VALUE_END)
    reader.commit()
    calls.open(name)
    calls.add("{")
    comma = ""
    while not (yield from reader.take_word("</invoke>")):
        key = yield from _read_tag(reader, "parameter")
        head, comma = f"{comma}{dump(key)}: ", ", "
        is_forced = tool is not None and tool.strict
        kinds = parameters.kinds(key)
        if is_forced and parameters.raw_forms(key) is None:
            value = yield from reader.json_value()
            if not kind_of(value):
                raise Malformed
        elif kinds <= {"string"}:
            reader.commit()
            calls.add(head + '"')
            yield from reader.pour((_VALUE_END,), lambda text: calls.add(dump(text)[1:-1]))
            head, value = "", '"'
        else:
            value = as_json((yield from reader.until(_VALUE_END)), kinds)
        yield from reader.expect(_VALUE_END)
        reader.commit()
        calls.add(head + value)
    reader.commit()
    calls.add("}")
    calls.close()


def _call_grammar(lark: Lark, function: Function) -> str:
    if function.schema is None:
        members = [rf'(/<parameter name="[\w.-]+">/ {lark.text_through(_VALUE_END)} "\n")*']
    else:
        parameters = Parameters(function.schema, _VALUE_END)
        if not parameters.are_independent():
            raise Inexpressible(function)
        members = [
            rf'({literal(_tag("parameter", key))} ({parameters.grammar(lark, key, function.field)}) "\n")'
            + "?" * (key not in function.schema.get("required", ()))
            for key in parameters.schemas
        ]
    return " ".join([literal(_tag("invoke", function.name) + "\n"), *members, literal("</invoke>\n")])
