"""Tool calls that a model writes before it has closed its reasoning."""

import contextlib
from collections.abc import Mapping

from ...protocol import common_pb2, tokenizer_pb2
from .calls import Calls
from .formats import CallFormat
from .reader import Malformed, Reader, Reading, Sink


class ReasoningCalls:
    """Passes reasoning on to `think`, but holds back calls until it is known whether the reasoning ends with them.

    A model that goes on thinking after a call, or after the bare marker, was only quoting it.
    """

    def __init__(self, form: CallFormat, tools: Mapping[str, common_pb2.Tool], think: Sink) -> None:
        self._form, self._think = form, think
        self._parsing = tokenizer_pb2.Parsing(tools=tools.values())
        # No grammar constrains the reasoning, so a call in it could break a strict tool's schema.
        self._callable = {name for name, tool in tools.items() if not tool.strict}
        self._held = list[str]()
        self._reader = Reader(on_commit=self._held.append)
        self._is_closed, self._last_calls = False, ""
        self._steps = self._read()

    def push(self, text: str) -> None:
        self._reader.feed(text)
        next(self._steps, None)

    def finish(self, is_closed: bool) -> str:
        """The text of the calls that the reasoning ends with. Unless `is_closed`, the answer ends there too."""
        self._is_closed, self._reader.ended = is_closed, True
        next(self._steps, None)
        return self._last_calls

    def _read(self) -> Reading[None]:
        reader = self._reader
        while (yield from reader.find((self._form.opener,), self._think)):
            self._held.clear()
            are_meant = yield from self._read_calls()
            is_last = not (yield from reader.spaces())
            reader.commit()
            if are_meant and is_last:
                self._last_calls = "".join(self._held)
            else:
                self._think("".join(self._held))

    def _read_calls(self) -> Reading[bool]:
        """Read the calls in a row, and return whether they would count at the end of the reasoning."""
        calls, names = Calls(self._parsing, id_of=lambda _, name: name, on_open=lambda: None), set[str]()
        while (yield from self._reader.take_word(self._form.opener)):
            with contextlib.suppress(Malformed):
                yield from self._form.read(self._reader, calls)
            if not (opened := calls.take_deltas()):
                break
            names.update(call.name for call in opened)
        # A call that the answer's end cuts short still counts, as it does elsewhere. An abandoned one does not.
        return bool(names) and names <= self._callable and (calls.are_whole or not self._is_closed)
