"""[f(k="v", n=1), g()]: calls as Python writes them, with keyword arguments."""

import re
from collections.abc import Sequence

from ...grammars.lark import Lark, literal
from ...messages.json_text import dump
from ..calls import Calls
from ..reader import Malformed, Reader, Reading, tags_in
from .base import Call, CallFormat, Function, Inexpressible
from .literals import PYTHON_WORDS, Literals
from .parameters import WORD_KEY, Parameters

_NAME = re.compile(r"[\w .:/@#+-]*")
_WORDS = {word: pythons for pythons, word in PYTHON_WORDS.items()}


class Pythonic(CallFormat):
    def __init__(self, opener: str = "", closer: str = "", *, may_be_bare: bool = False, is_list: bool = True) -> None:
        """`may_be_bare`: the tags may be left out. Calls that are not in a list have a line each."""
        self.opener, self._closer, self.markers = opener, closer, tags_in(opener, closer)
        self.bare_starts = "[" * may_be_bare
        self._start, self._gap, self._end = ("[", ", ", "]") if is_list else ("", "\n", "")

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from reader.expect(self._start)
        while True:
            yield from self._read_call(reader, calls)
            yield from reader.take_word(",")
            reader.commit()
            if (yield from reader.take_word(self._end or self._closer)):
                break
        if self._closer and self.bare_starts:
            yield from reader.take_word(self._closer)
        elif self._closer and self._end:
            reader.commit()
            yield from reader.expect(self._closer)

    def grammar(self, lark: Lark, functions: Sequence[Function], several: bool) -> str:
        each = (f'{literal(function.name + "(")} {_arguments_grammar(lark, function)} ")"' for function in functions)
        call = lark.rule(" | ".join(each))
        calls = f"{call} ({literal(self._gap)} {call})*" if several else call
        closer = lark.marker(self._closer) + "?" * bool(self.bare_starts and self._closer)
        return f"{lark.marker(self._start)} {calls} {lark.marker(self._end)} {closer}"

    def write(self, calls: Sequence[Call]) -> str:
        texts = []
        for name, arguments in calls:
            values = {key: dump(value) for key, value in arguments.items()}
            texts.append(f"{name}({', '.join(f'{key}={_WORDS.get(text, text)}' for key, text in values.items())})")
        text = self._start + self._gap.join(texts) + self._end
        return text if self.bare_starts else self.opener + text + self._closer

    def _read_call(self, reader: Reader, calls: Calls) -> Reading[None]:
        """Where the tags may be missing, only a known name tells a call from other text."""
        yield from reader.spaces()
        name = (yield from reader.run(_NAME)).strip()
        if name not in calls.tools and (self.bare_starts or not name or " " in name):
            raise Malformed
        yield from reader.expect("(")
        calls.open(name)
        yield from Literals(reader, calls.add).read_arguments("=", ")", Parameters.of(calls, name).free_kinds)
        calls.close()


def _arguments_grammar(lark: Lark, function: Function) -> str:
    """A value is JSON, which Python reads too but for three words."""
    if function.schema is None:
        member = lark.rule(rf'/[\w.-]+=/ ({lark.json({}, function.field)} | "True" | "False" | "None")')
        return f'({member} (", " {member})*)?'
    if not (parameters := Parameters(function.schema)).are_independent(WORD_KEY):
        raise Inexpressible(function)
    members = {
        key: f"{literal(key + '=')} {parameters.python_grammar(lark, schema, function)}"
        for key, schema in parameters.schemas.items()
    }
    return parameters.listed_grammar(lark, members, '", "')
