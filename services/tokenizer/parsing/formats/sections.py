"""A section of calls, each with its name between markers and then its arguments as JSON. DeepSeek and Kimi write it."""

import re
from collections.abc import Sequence

from ...grammars.lark import Lark, literal
from ...messages.json_text import dump
from ..calls import Calls
from ..reader import Malformed, Reader, Reading, tags_in
from .base import Call, CallFormat, Function
from .json_calls import arguments_grammar

_NAME = re.compile(r"[^<>{}`\n]*")
_NAMESPACE = "functions."
_NUMBER = re.compile(r":[0-9]+\Z")


def kimi_id(name: str, number: int) -> str:
    """`number` counts the conversation's calls before this one."""
    return f"{_NAMESPACE}{name}:{number}"


class Section(CallFormat):
    def __init__(self, section: tuple[str, str], call: str, gap: str = "") -> None:
        """`call` is the text of one call, with NAME and ARGUMENTS in it. `gap` comes between two calls."""
        (self.opener, self._closer), self._gap = section, gap
        self._before, self._between, self._after = re.split("NAME|ARGUMENTS", call)
        self.markers = tags_in(*section, call)

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        while True:
            yield from reader.expect_tags(self._before)
            if not (name := self._name_in((yield from reader.run(_NAME)).strip())):
                raise Malformed
            yield from reader.expect_tags(self._between)
            yield from calls.read_arguments(reader, name)
            yield from reader.expect_tags(self._after)
            reader.commit()
            if (yield from reader.take_word(self._closer)):
                return

    def grammar(self, lark: Lark, functions: Sequence[Function], several: bool) -> str:
        between = lark.marker(self._between)
        named = (
            f"{self._label_grammar(lark, each.name)} {between} {arguments_grammar(lark, each)}" for each in functions
        )
        call = lark.rule(f"{lark.marker(self._before)} ({' | '.join(named)}) {lark.marker(self._after)}")
        return f"{call} {f'({lark.marker(self._gap)} {call})*' * several} {lark.marker(self._closer)}"

    def write(self, calls: Sequence[Call]) -> str:
        texts = (
            self._before + self._label(name, number) + self._between + dump(arguments) + self._after
            for number, (name, arguments) in enumerate(calls)
        )
        return self.opener + self._gap.join(texts) + self._closer

    def _label(self, name: str, number: int) -> str:
        return name

    def _label_grammar(self, lark: Lark, name: str) -> str:
        return literal(name)

    def _name_in(self, label: str) -> str:
        return label


class KimiSection(Section):
    """In place of a call's name it has the call's id, functions.f:0.

    The client gets an id of that form, but with our count, since a model may repeat a number.
    """

    def call_id(self, source: str, name: str, number: int) -> str:
        return kimi_id(name, number)

    def _label(self, name: str, number: int) -> str:
        return kimi_id(name, number)

    def _label_grammar(self, lark: Lark, name: str) -> str:
        return lark.terminal(f"{literal(f'{_NAMESPACE}{name}:')} /[0-9]{{1,6}}/")

    def _name_in(self, label: str) -> str:
        return _NUMBER.sub("", label.removeprefix(_NAMESPACE))
