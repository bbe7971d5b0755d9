"""Cuts an answer into reasoning, texts and tool calls that open and close one after the other.

Anthropic calls these content blocks, and OpenAI's Responses API output items.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal

from ....common.errors import RequestError
from ....protocol.common_pb2 import ToolCall
from ...records.delta import Delta, join_calls
from ..reading.json_types import Json

Kind = Literal["reasoning", "text", "call"]


@dataclass
class Segment:
    kind: Kind
    index: int
    call: ToolCall  # For a call: its id and its name.
    texts: list[str] = field(default_factory=list)  # For a call, they are its arguments.

    @property
    def text(self) -> str:
        return "".join(self.texts)


class SegmentWriter(ABC):
    """Turns one answer's deltas into a dialect's events. A response that is not streamed is built by the same steps."""

    def __init__(self) -> None:
        self._segment: Segment | None = None
        self._events: list[Json] = []

    def take_events(self) -> list[Json]:
        events, self._events = self._events, []
        return events

    def push(self, delta: Delta) -> None:
        calls = join_calls(delta.tool_calls) if delta.tool_calls else []
        if calls and not calls[0].id:  # The rest of the open call was written before anything else in the delta.
            self._extend(calls.pop(0).arguments)
        if delta.reasoning:
            self._say("reasoning", delta.reasoning)
        if delta.text:
            self._say("text", delta.text)
        for call in calls:
            self._start("call", call)
            self._extend(call.arguments)
        if delta.finish_reason:
            last = self._segment or self._start("text", ToolCall())  # Clients expect at least one.
            self._close(last, delta.finish_reason)
            self._finish(delta.finish_reason)

    def begin(self) -> None:  # noqa: B027
        """Write the events that go out before any token."""

    @abstractmethod
    def fail(self, error: RequestError) -> None:
        """Write the last event of a stream that cannot go on."""

    @abstractmethod
    def _open(self, segment: Segment) -> None: ...

    @abstractmethod
    def _add(self, segment: Segment, text: str) -> None: ...

    @abstractmethod
    def _close(self, segment: Segment, finish_reason: str) -> None:
        """Only the last segment has a finish reason."""

    @abstractmethod
    def _finish(self, finish_reason: str) -> None: ...

    def _say(self, kind: Kind, text: str) -> None:
        if not self._segment or self._segment.kind != kind:
            self._start(kind, ToolCall())
        self._extend(text)

    def _start(self, kind: Kind, call: ToolCall) -> Segment:
        if previous := self._segment:
            self._close(previous, "")
        self._segment = Segment(kind, previous.index + 1 if previous else 0, call)
        self._open(self._segment)
        return self._segment

    def _extend(self, text: str) -> None:
        assert self._segment
        if text:
            self._segment.texts.append(text)
            self._add(self._segment, text)
