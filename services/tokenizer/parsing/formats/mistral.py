"""[TOOL_CALLS] and a JSON list of calls, or, from tokenizer version 11, [TOOL_CALLS]f[ARGS]{...} for each call."""

import re
from collections.abc import Sequence

from ...grammars.lark import Lark, literal
from ..calls import Calls, make_id
from ..reader import Malformed, Reader, Reading
from .base import Call, CallFormat, Function
from .json_calls import arguments_grammar, call_grammar, list_grammar, read_items, write_list

_CALLS, _ID, _ARGS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_WORD = re.compile(r"[^\[\]{}<>\"\n]*")
_ID_PATTERN = "[a-zA-Z0-9]{9}"


def mistral_id(call_id: str) -> str:
    """Mistral's models accept only one form of call id, so an id from another model's turn is converted."""
    return call_id if re.fullmatch(_ID_PATTERN, call_id) else make_id(call_id, 9)


class Mistral(CallFormat):
    """An id that the model writes is ignored, because it repeats from one answer to the next."""

    opener = _CALLS
    markers = (_CALLS, _ID, _ARGS)

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        if (yield from reader.take_word("[")):
            yield from read_items(reader, calls)
            return
        if not (name := (yield from reader.run(_WORD)).strip()):
            raise Malformed
        if (yield from reader.take(_ID)):
            yield from reader.run(_WORD)
        if not (yield from reader.take(_ARGS)) and name not in calls.tools:
            raise Malformed
        yield from calls.read_arguments(reader, name)

    def grammar(self, lark: Lark, functions: Sequence[Function], several: bool) -> str:
        if not lark.is_token(_ARGS):
            own_id = "(" + literal(', "id": "') + f" /{_ID_PATTERN}/ " + literal('"') + ")?"
            return '" "? "[" ' + list_grammar(call_grammar(lark, functions, more=own_id), several)
        own_id = f"({lark.marker(_ID)} /{_ID_PATTERN}/)?" if lark.is_token(_ID) else ""
        calls = [
            f"{literal(each.name)} {own_id} {lark.marker(_ARGS)} {arguments_grammar(lark, each)}" for each in functions
        ]
        return self.repeated(lark, lark.rule(" | ".join(calls)), "", several)

    def write(self, calls: Sequence[Call]) -> str:
        return _CALLS + write_list(calls)

    def call_id(self, source: str, name: str, number: int) -> str:
        return make_id(source, 9)
