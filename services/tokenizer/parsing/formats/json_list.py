"""[{"name": "f", "arguments": {...}}, ...], with or without tags around it."""

from collections.abc import Sequence

from ...grammars.lark import Lark
from ..calls import Calls
from ..reader import Reader, Reading, tags_in
from .base import Call, CallFormat, Function
from .json_calls import call_grammar, list_grammar, read_items, write_list


class JsonList(CallFormat):
    def __init__(self, opener: str = "", closer: str = "", older_opener: str = "") -> None:
        """With an `older_opener`, the answer may start with either opener or with neither.

        An opener that is an ordinary word includes the list's bracket, so that the word alone starts no call.
        """
        self.opener, self._closer, self._older_opener = opener, closer, older_opener
        self._bracket = "" if opener.endswith("[") else "["
        self.bare_starts = "[" + older_opener[:1] if older_opener or not opener else ""
        self.markers = tags_in(opener, closer, older_opener)

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from self._read(reader, calls, is_marked=True)

    def read_unopened(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from reader.take_word(self._older_opener)
        yield from self._read(reader, calls, is_marked=False)

    def grammar(self, lark: Lark, functions: Sequence[Function], several: bool) -> str:
        items = list_grammar(call_grammar(lark, functions), several)
        return f"{lark.marker(self._bracket)} {items} {lark.marker(self._closer)}"

    def write(self, calls: Sequence[Call]) -> str:
        return self.opener.removesuffix("[") + write_list(calls) + self._closer

    def _read(self, reader: Reader, calls: Calls, is_marked: bool) -> Reading[None]:
        yield from reader.expect(self._bracket)
        yield from read_items(reader, calls, is_marked)
        yield from reader.expect_tags(self._closer)
