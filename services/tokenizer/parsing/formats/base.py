"""The interface of a tool-call format: how to parse it, constrain it and write it."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from ...grammars.lark import ANY_TEXT, Lark
from ...grammars.loosening import Leniency
from ..calls import Calls, make_id
from ..reader import Reader, Reading

Call: TypeAlias = tuple[str, dict[str, Any]]  # A function's name, and its arguments.


@dataclass(frozen=True)
class Function:
    """A tool, as a grammar needs it."""

    name: str
    schema: dict[str, Any] | None  # None: any arguments will do.
    field: str  # The request field that an error in the schema names.
    leniency: Leniency


class Inexpressible(Exception):
    """The format cannot guarantee that arguments fit this function's schema."""

    def __init__(self, function: Function, more: str = "") -> None:
        self.field = function.field
        self.rule = "must list them in properties, with no rule that ties them together" + more


class CallFormat(abc.ABC):
    opener = ""  # Calls start with it, anywhere in the content.
    bare_starts = ""  # Calls at the start of the content may leave out the opener, and start with one of these.
    inner_opener = ""  # A model that forgets the opener starts with this tag, anywhere in the content.
    markers: tuple[str, ...] = ()  # The strings that may be special tokens.
    stops: tuple[str, ...] = ()  # The markers that end an answer.

    @abc.abstractmethod
    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        """Read the calls that follow the opener, or raise Malformed. Text that is not committed then is content."""

    def read_unopened(self, reader: Reader, calls: Calls) -> Reading[None]:
        """Like `read`, where the opener is missing. If `inner_opener` comes next, it reads at least that."""
        yield from self.read(reader, calls)

    @abc.abstractmethod
    def grammar(self, lark: Lark, functions: Sequence[Function], several: bool) -> str:
        """An expression for what follows the opener. `read` turns all that it matches into calls that fit."""

    @abc.abstractmethod
    def write(self, calls: Sequence[Call]) -> str:
        """The text of these names and arguments, for a chat template that cannot write calls."""

    def call_id(self, source: str, name: str, number: int) -> str:
        """`source` is different for every call, and `number` counts the conversation's calls before this one."""
        return "call_" + make_id(source, 24)

    def only_calls(self, lark: Lark, calls: str) -> str:
        """An expression for an answer that is all calls. `calls` is the result of `grammar`."""
        return f"{lark.marker(self.opener)}{'?' * bool(self.bare_starts)} {calls}" if self.opener else calls

    def text_or_calls(self, lark: Lark, calls: str) -> str:
        """An expression for any answer whose calls, if it has some, match `calls`."""
        if not self.bare_starts:
            return f"{lark.text_without(self.opener)} | {lark.text_through(self.opener)} {calls}"
        escaped = "".join(f"\\x{ord(char):02x}" for char in self.bare_starts)
        text = rf"/\s*[^\s{escaped}]{ANY_TEXT[1:]}"  # It must not start like a call.
        return f"{lark.text_without(self.opener, text)} | {self.only_calls(lark, calls)}"

    def repeated(self, lark: Lark, call: str, gap: str, several: bool) -> str:
        """An expression for calls that each have an opener of their own, without the first opener."""
        return f"{call} ({lark.marker(gap + self.opener)} {call})*" if several else call
