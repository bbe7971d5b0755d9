"""Splits one answer into reasoning, content and tool calls as it streams."""

import enum

from ...protocol import tokenizer_pb2
from .calls import Calls
from .formats import FORMATS, CallFormat
from .formats.channels import Channels, Header
from .reader import Malformed, Reader, Reading
from .reasoning import REASONING_PARSERS, ChannelReasoning, Reasoning
from .reasoning_calls import ReasoningCalls


class Ending(enum.Enum):
    STOP_TOKEN = enum.auto()
    STOP_STRING = enum.auto()
    LENGTH = enum.auto()


def markers_of(call_format: str | None, reasoning_parser: str | None) -> tuple[str, ...]:
    of_calls = FORMATS[call_format].markers if call_format else ()
    return of_calls + (REASONING_PARSERS[reasoning_parser].tokens if reasoning_parser else ())


class AnswerParser:
    """Its output depends only on the text so far, and not on how that was cut into deltas."""

    def __init__(self, parsing: tokenizer_pb2.Parsing, call_id_seed: int) -> None:
        self.markers = markers_of(parsing.call_format, parsing.reasoning_parser)
        self._format = FORMATS.get(parsing.call_format)
        self._reasoning = REASONING_PARSERS.get(parsing.reasoning_parser)
        self._reader, self._seed, self._earlier_calls = Reader(), call_id_seed, parsing.earlier_calls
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
        reasoning, form = self._reasoning, self._format
        channels = reasoning.channels if isinstance(reasoning, ChannelReasoning) else form
        if isinstance(channels, Channels):
            yield from self._read_messages(channels)
        else:
            if reasoning and (yield from reasoning.read_start(self._reader, is_thinking, self._content.append)):
                yield from self._read_reasoning(reasoning)
            yield from self._read_content()
        if not self._follows_call:
            self._content += self._spaces

    def _read_content(self) -> Reading[None]:
        reasoning, form = self._reasoning, self._format
        closer = (yield from reasoning.read_wrapper(self._reader)) if reasoning else ""
        if form and form.bare_starts:
            yield from self._read_calls(form)
        starts = [closer] * bool(closer) + ([reasoning.start] if reasoning and reasoning.recurs else [])
        if form:
            # No grammar looks for the inner opener, so a call that starts with it could break a strict tool's schema.
            is_loose = not any(tool.strict for tool in self._calls.tools.values())
            starts += filter(None, (form.opener, form.inner_opener * is_loose))
        while marker := (yield from self._reader.find(tuple(starts), self._say if form else self._content.append)):
            if marker == closer:
                yield from self._reader.take(closer)
                if not (yield from self._reader.spaces()):  # Before the answer's end, it is only quoted.
                    self._reader.commit()
            elif reasoning and marker == reasoning.start:
                yield from reasoning.read_start(self._reader, True, self._content.append)
                yield from self._read_reasoning(reasoning)
            elif form:
                yield from self._read_calls(form)

    def _read_messages(self, channels: Channels) -> Reading[None]:
        """Text without a header is content, as it is when the answer continues a message."""
        reader, form, has_more = self._reader, self._format, True
        spoken = set[bool]()  # Whether each message so far was reasoning.
        while has_more:
            header = (yield from channels.read_header(reader, self._calls.tools)) or Header()
            if header.words and self._ending is Ending.STOP_TOKEN:  # The model left out <|message|>.
                reader.put_back(header.words)
            if header.function and form is channels:
                yield from self._attempt(channels.read_call(reader, self._calls, header.function))
            elif form and form is not channels and not header.is_reasoning:
                yield from self._read_calls(form)  # A grammar has forced them as plain JSON.
            elif header.is_reasoning in spoken and (yield from reader.peek()):
                (self._thought if header.is_reasoning else self._spaces).append("\n")
            else:
                spoken.add(header.is_reasoning)
            has_more = yield from channels.read_text(reader, self._thought.append if header.is_reasoning else self._say)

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
        is_opened = form.opener and (yield from self._reader.take_word(form.opener))
        yield from self._attempt((form.read if is_opened else form.read_unopened)(self._reader, self._calls))

    def _attempt(self, reading: Reading[None]) -> Reading[None]:
        """What turns out not to be part of a call is content."""
        try:
            yield from reading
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

    def _call_id(self, index: int, name: str) -> str:
        assert self._format
        return self._format.call_id(f"{self._seed} {index}", name, self._earlier_calls + index)
