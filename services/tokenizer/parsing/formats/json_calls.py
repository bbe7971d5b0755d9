"""A call as {"name": ..., "arguments": {...}}, which several formats share."""

from collections.abc import Sequence
from typing import Any

from ...grammars.lark import Lark, literal
from ...messages.json_text import dump, escape_controls, kind_of, load
from ..calls import Calls
from ..reader import Malformed, Reader, Reading
from .base import Call, Function

_ARGUMENTS = ("arguments", "parameters")


def read_call(reader: Reader, calls: Calls, is_marked: bool = True) -> Reading[None]:
    """The keys may come in any order. With no marker, only a known name with arguments tells a call from other JSON."""
    name, early_arguments, is_open = "", "", False
    yield from reader.expect("{")
    while True:
        key = yield from _read_string(reader)
        yield from reader.expect(":")
        if key == "name" and not name:
            name = yield from _read_string(reader)
            if not name or not (is_marked or name in calls.tools):
                raise Malformed
        elif key in _ARGUMENTS and not is_open and not early_arguments:
            if name and (yield from reader.spaces()) == "{":
                is_open = True
                yield from calls.read_arguments(reader, name)
            else:
                early_arguments = _as_object((yield from reader.json_value()))
        elif key in ("id", "type"):
            yield from reader.json_value()
        else:
            raise Malformed
        if not (yield from reader.take_word(",")):
            break
    yield from reader.expect("}")
    if not is_open:
        if not name or not (is_marked or early_arguments):
            raise Malformed
        calls.open(name)
        calls.add(early_arguments or "{}")
        calls.close()
    reader.commit()


def read_items(reader: Reader, calls: Calls, is_marked: bool = True) -> Reading[None]:
    """The calls of a list whose first bracket has been read."""
    yield from read_call(reader, calls, is_marked)
    while (yield from reader.take_word(",")):
        yield from read_call(reader, calls, is_marked)
    yield from reader.expect("]")


def call_grammar(lark: Lark, functions: Sequence[Function], key: str = "arguments", more: str = "") -> str:
    """`more` is an expression for members after the arguments.

    The lexer never backs up. So the call is cut into JSON's own lexemes, or it would hide other JSON that starts alike.
    """
    colon, comma = '":" " "', '"," " "'
    calls = [
        f"{literal(dump(each.name))} {comma} {literal(dump(key))} {colon} {arguments_grammar(lark, each)}"
        for each in functions
    ]
    return lark.rule(f'"{{" {literal(dump("name"))} {colon} ({" | ".join(calls)}) {more} "}}"')


def list_grammar(call: str, several: bool) -> str:
    """For what `read_items` reads."""
    return f'{call} (", " {call})* "]"' if several else f'{call} "]"'


def arguments_grammar(lark: Lark, function: Function) -> str:
    return lark.json((function.schema or {}) | {"type": "object"}, function.field, function.leniency)


def write_call(name: str, arguments: dict[str, Any], key: str = "arguments") -> str:
    return dump({"name": name, key: arguments})


def write_list(calls: Sequence[Call]) -> str:
    return f"[{', '.join(write_call(*call) for call in calls)}]"


def _read_string(reader: Reader) -> Reading[str]:
    if (yield from reader.spaces()) != '"':
        raise Malformed
    return _unquote((yield from reader.json_value()))


def _unquote(text: str) -> str:
    try:
        return str(load(text))
    except ValueError:
        raise Malformed from None


def _as_object(text: str) -> str:
    """Some models write the arguments as a string that holds them, as OpenAI's API does."""
    if text.startswith('"'):
        text = escape_controls(_unquote(text))
    if kind_of(text) != "object":
        raise Malformed
    return text
