"""The tool calls of one answer, as a format's parser finds them."""

import hashlib
import string
from collections.abc import Callable

from ...protocol import common_pb2, tokenizer_pb2
from ..messages.json_text import kind_of
from .reader import Malformed, Reader, Reading

_ID_CHARACTERS = string.ascii_letters + string.digits


def make_id(source: str, length: int) -> str:
    return "".join(_ID_CHARACTERS[byte % 62] for byte in hashlib.shake_128(source.encode()).digest(length))


class Calls:
    """A call that has been opened is on its way to the client, and cannot be taken back."""

    def __init__(self, parsing: tokenizer_pb2.Parsing, id_of: Callable[[int, str], str], on_open: Callable[[], None]):
        """`id_of` takes a call's index and its name."""
        self.tools = {tool.name: tool for tool in parsing.tools}
        self._one_call, self._id_of, self._on_open = parsing.one_call, id_of, on_open
        self._deltas: list[tuple[int, str, list[str]]] = []  # An index, a name if the call is new, and arguments.
        self._opened = self._whole = 0

    @property
    def are_whole(self) -> bool:
        return 0 < self._whole == (1 if self._one_call else self._opened)

    def open(self, name: str) -> None:
        self._opened += 1
        self._on_open()
        if self._is_wanted:
            self._deltas.append((self._opened - 1, name, []))

    def add(self, arguments: str) -> None:
        if self._is_wanted:
            if not self._deltas:
                self._deltas.append((self._opened - 1, "", []))
            self._deltas[-1][2].append(arguments)

    def close(self) -> None:
        """End the open call. Its arguments must be a valid JSON object by now."""
        self._whole += self._is_wanted

    def read_arguments(self, reader: Reader, name: str) -> Reading[None]:
        """A call whose arguments come next, as a JSON object."""
        if (yield from reader.spaces()) != "{":
            raise Malformed
        reader.commit()
        self.open(name)
        if kind_of((yield from reader.json_value(self.add))) == "object":
            self.close()

    def take_deltas(self) -> list[common_pb2.ToolCall]:
        deltas, self._deltas = self._deltas, []
        return [
            common_pb2.ToolCall(
                index=index, id=name and self._id_of(index, name), name=name, arguments="".join(arguments)
            )
            for index, name, arguments in deltas
        ]

    @property
    def _is_wanted(self) -> bool:
        return self._opened == 1 or not self._one_call
