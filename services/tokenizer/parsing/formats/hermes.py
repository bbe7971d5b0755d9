"""<tool_call>{"name": "f", "arguments": {...}}</tool_call>, once for each call. Hermes and Qwen write it."""

from collections.abc import Sequence
from typing import Any

from ...grammars.lark import Lark
from ..calls import Calls
from ..reader import Reader, Reading
from .base import CallFormat, Function
from .json_calls import call_grammar, read_call, write_call

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"


class Hermes(CallFormat):
    opener = _OPEN
    markers = (_OPEN, _CLOSE)

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from read_call(reader, calls)
        yield from reader.expect(_CLOSE)

    def grammar(self, lark: Lark, functions: Sequence[Function], several: bool) -> str:
        call = lark.rule(rf'"\n" {call_grammar(lark, functions)} "\n" {lark.marker(_CLOSE)}')
        return rf'{call} ("\n" {lark.marker(_OPEN)} {call})*' if several else call

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        return "\n".join(f"{_OPEN}\n{write_call(*call)}\n{_CLOSE}" for call in calls)
