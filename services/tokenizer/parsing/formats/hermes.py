"""<tool_call>{"name": "f", "arguments": {...}}</tool_call>, once for each call. Other families change its tags."""

from collections.abc import Sequence

from ...grammars.lark import Lark, literal
from ..calls import Calls
from ..reader import Reader, Reading, tags_in
from .base import Call, CallFormat, Function
from .json_calls import call_grammar, read_call, write_call


class Hermes(CallFormat):
    def __init__(self, opener: str, closer: str, key: str = "arguments", lead: str = "\n") -> None:
        """`lead` follows the opener, and `closer` includes any newline that the model writes before the tag."""
        self.opener, self._closer, self._key, self._lead = opener, closer, key, lead
        self.markers = tags_in(opener, closer)

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from read_call(reader, calls)
        yield from reader.expect_tags(self._closer)

    def grammar(self, lark: Lark, functions: Sequence[Function], several: bool) -> str:
        call = lark.rule(
            f"{literal(self._lead)} {call_grammar(lark, functions, self._key)} {lark.marker(self._closer)}"
        )
        return self.repeated(lark, call, "\n", several)

    def write(self, calls: Sequence[Call]) -> str:
        return "\n".join(f"{self.opener}{self._lead}{write_call(*call, self._key)}{self._closer}" for call in calls)
