"""For a named call that is forced on a model whose own format is not known, or cannot hold the schema."""

from collections.abc import Sequence

from ...grammars.lark import Lark
from ...messages.json_text import dump
from ..calls import Calls
from ..reader import Reader, Reading
from .base import Call, CallFormat, Function
from .json_calls import arguments_grammar


class BareArguments(CallFormat):
    """The answer is the arguments of the one tool."""

    bare_starts = "{"

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from calls.read_arguments(reader, next(iter(calls.tools)))

    def grammar(self, lark: Lark, functions: Sequence[Function], several: bool) -> str:
        return arguments_grammar(lark, functions[0])

    def write(self, calls: Sequence[Call]) -> str:
        return "\n".join(dump(arguments) for _, arguments in calls)
