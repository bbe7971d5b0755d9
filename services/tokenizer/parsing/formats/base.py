"""The interface of a tool-call format: how to parse it, constrain it and write it."""

import abc
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ...grammars.lark import Lark
from ...grammars.loosening import Leniency
from ..calls import Calls, make_id
from ..reader import Reader, Reading


@dataclass(frozen=True)
class Function:
    """A tool, as a grammar needs it."""

    name: str
    schema: dict[str, Any] | None  # None: any arguments will do.
    field: str  # The request field that an error in the schema names.
    leniency: Leniency


class Inexpressible(Exception):
    """The format cannot guarantee that arguments fit this function's schema."""

    def __init__(self, function: Function) -> None:
        self.field = function.field


class CallFormat(abc.ABC):
    opener = ""  # Calls start with it, anywhere in the content.
    may_start_bare = False  # Whether calls at the start of the content may leave out the opener.
    markers: tuple[str, ...] = ()  # The strings that may be special tokens.

    @abc.abstractmethod
    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        """Read the calls that follow the opener, or raise Malformed. Text that is not committed then is content."""

    @abc.abstractmethod
    def grammar(self, lark: Lark, functions: Sequence[Function], several: bool) -> str:
        """An expression for what follows the opener. `read` turns all that it matches into calls that fit."""

    @abc.abstractmethod
    def write(self, calls: Sequence[tuple[str, dict[str, Any]]]) -> str:
        """The text of these names and arguments, for a chat template that cannot write calls."""

    def call_id(self, source: str) -> str:
        return "call_" + make_id(source, 24)
