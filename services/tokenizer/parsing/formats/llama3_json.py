"""{"name": "f", "parameters": {...}}, at the start of the answer or after <|python_tag|>, with ";" between calls."""

from collections.abc import Sequence

from ...grammars.lark import Lark
from ..calls import Calls
from ..reader import Reader, Reading
from .base import Call, CallFormat, Function
from .json_calls import call_grammar, read_call, write_call


class Llama3Json(CallFormat):
    opener = "<|python_tag|>"
    bare_starts = "{"
    markers = (opener,)

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        while True:
            yield from read_call(reader, calls, is_marked=False)
            if (yield from reader.spaces()) in (";", ","):
                yield from reader.take((yield from reader.peek()))
            if not (yield from reader.spaces()):
                return

    def grammar(self, lark: Lark, functions: Sequence[Function], several: bool) -> str:
        call = call_grammar(lark, functions, "parameters")
        return f'{call} ("; " {call})*' if several else call

    def write(self, calls: Sequence[Call]) -> str:
        return "; ".join(write_call(*call, "parameters") for call in calls)
