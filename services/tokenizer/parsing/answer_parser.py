"""Splits one answer into reasoning, content and tool calls as it streams."""

import enum

from ...protocol import tokenizer_pb2
from .calls import Calls
from .formats import FORMATS, CallFormat
from .reader import Malformed, Reader, Reading
from .reasoning import REASONING_PARSERS, Reasoning
from .reasoning_calls import ReasoningCalls


class Ending(enum.Enum):
    STOP_TOKEN = enum.auto()
    STOP_STRING = enum.auto()
    LENGTH = enum.auto()


def markers_of(call_format: str | None, reasoning_parser: str | None) -> tuple[str, ...]:
    reasoning = REASONING_PARSERS[reasoning_parser] if reasoning_parser else None
    return (FORMATS[call_format].markers if call_format else ()) + (
        (reasoning.start, reasoning.end) if reasoning else ()
    )


class AnswerParser:
    """Its output depends only on the text so far, and not on how that was cut into deltas."""

    def __init__(self, parsing: tokenizer_pb2.Parsing, call_id_seed: int) -> None:
        self.markers = markers_of(parsing.call_format, parsing.reasoning_parser)
        self._format = FORMATS.get(parsing.call_format)
        self._reasoning = REASONING_PARSERS.get(parsing.reasoning_parser)
        self._reader, self._seed = Reader(), call_id_seed
        self._calls = Calls(parsing, self._call_id, self._on_call)
        self._content, self._thought = list[str](), list[str]()
        self._spaces = list[str]()  # Held back, since whitespace beside a call is not content.
        self._follows_call = self._ends_within_call = self._is_over = False
        self._ending: Ending | None = None
        self._steps = self._read(parsing.is_thinking)

    def push(self, text: str, ending: Ending | None = None) -> tuple[str, tokenizer_pb2.Parsed | None]:
        """Return the content that can be sent, and the rest, if there is any."""
        if self._is_over:
            return "", None
        self._reader.feed(text)
        next(self._steps, None)
        if ending:
            self._ending, self._reader.ended, self._is_over = ending, True, True
            next(self._steps, None)
        content, thought, calls = "".join(self._content), "".join(self._thought), self._calls.take_deltas()
        self._content.clear()
        self._thought.clear()
        is_done = ending not in (None, Ending.LENGTH) and self._calls.are_whole and not self._ends_within_call
        if thought or calls or is_done:
            return content, tokenizer_pb2.Parsed(reasoning=thought, tool_calls=calls, ends_with_calls=is_done)
        return content, None

    def _read(self, is_thinking: bool) -> Reading[None]:
        if self._reasoning and (yield from self._reasoning.read_start(self._reader, is_thinking, self._content.append)):
            yield from self._read_reasoning(self._reasoning)
        if not self._format:
            yield from self._reader.find((), self._content.append)
            return
        if self._format.may_start_bare:
            yield from self._read_calls(self._format)
        while (yield from self._reader.find((self._format.opener,) if self._format.opener else (), self._say)):
            yield from self._read_calls(self._format)
        if not self._follows_call:
            self._content += self._spaces

    def _read_reasoning(self, reasoning: Reasoning) -> Reading[None]:
        """If the reasoning ends with tool calls, they are put back and read as the start of the answer."""
        reader, think, calls = self._reader, (self._thought if reasoning.splits else self._content).append, ""
        if self._format and self._format.opener:
            held = ReasoningCalls(self._format, self._calls.tools, think)
            is_closed = yield from reader.find((reasoning.end,), held.push)
            calls = held.finish(bool(is_closed))
            if calls and (yield from reader.look_ahead(reader.find((self._format.opener,)))):
                think(calls)  # The model repeats them after its reasoning. Returning both would run a tool twice.
                calls = ""
        else:
            yield from reader.find((reasoning.end,), think)
        yield from reasoning.read_end(reader, self._content.append)
        reader.put_back(calls)

    def _read_calls(self, form: CallFormat) -> Reading[None]:
        try:
            if form.opener:
                yield from self._reader.take_word(form.opener)
            yield from form.read(self._reader, self._calls)
            self._reader.commit()
        except Malformed:
            # Models often end their turn without the closing marker.
            self._ends_within_call = self._ending is Ending.STOP_STRING
            self._say(self._reader.commit())

    def _say(self, text: str) -> None:
        if words := text.rstrip():
            self._content += (*self._spaces, words)
            self._spaces, self._follows_call = [], False
        self._spaces.append(text[len(words) :])

    def _on_call(self) -> None:
        self._spaces, self._follows_call = [], True

    def _call_id(self, index: int) -> str:
        assert self._format
        return self._format.call_id(f"{self._seed} {index}")
