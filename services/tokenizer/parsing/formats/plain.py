"""For a call that is forced on a model whose own format is not known, or cannot hold the schema."""

from collections.abc import Sequence
from typing import Any

from ...grammars.lark import Lark
from ...messages.json_text import dump
from ..calls import Calls
from ..reader import Reader, Reading
from .base import CallFormat, Function
from .json_calls import arguments_grammar, call_grammar, list_grammar, read_list, write_list


class BareArguments(CallFormat):
    """The answer is the arguments of the one tool."""

    may_start_bare = True

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from calls.read_arguments(reader, next(iter(calls.tools)))

    def grammar(self, lark: Lark, functions: Sequence[Function], several: bool) -> str:
        return arguments_grammar(lark, functions[0])

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        return "\n".join(dump(arguments) for _, arguments in calls)


class JsonList(CallFormat):
    """The answer is a list of calls."""

    may_start_bare = True

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from read_list(reader, calls)

    def grammar(self, lark: Lark, functions: Sequence[Function], several: bool) -> str:
        return list_grammar(call_grammar(lark, functions), several)

    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        return write_list(calls)
