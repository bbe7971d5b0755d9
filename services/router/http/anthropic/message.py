"""Formats an answer as Anthropic's message, whole or as events."""

import base64
import contextlib
import hashlib

import pydantic_core

from ....common.errors import RequestError
from ...records.request import RequestRecord
from ..reading.json_types import Json
from ..statuses import status_of
from ..translation.segments import Segment, SegmentWriter
from .errors import describe_error

# For each kind of segment: the type of its deltas, and their field.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageWriter(SegmentWriter):
    def __init__(self, record: RequestRecord) -> None:
        super().__init__()
        self._record = record
        self._segments: list[Segment] = []
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}

    def whole(self) -> Json:
        return self._message([_block(segment, is_whole=True) for segment in self._segments], self._usage())

    def fail(self, error: RequestError) -> None:
        self._events.append(describe_error(error, status_of(error)))

    def _open(self, segment: Segment) -> None:
        if not self._segments:  # Only now has a worker said how much of the prompt was cached.
            self._events.append({"type": "message_start", "message": self._message([], self._usage_of_prompt())})
        self._segments.append(segment)
        block = _block(segment, is_whole=False)
        self._events.append({"type": "content_block_start", "index": segment.index, "content_block": block})

    def _add(self, segment: Segment, text: str) -> None:
        kind, field = _DELTAS[segment.kind]
        self._add_delta(segment, {"type": kind, field: text})

    def _close(self, segment: Segment, finish_reason: str) -> None:
        if segment.kind == "reasoning":
            self._add_delta(segment, {"type": "signature_delta", "signature": _signature(segment.text)})
        self._events.append({"type": "content_block_stop", "index": segment.index})

    def _finish(self, finish_reason: str) -> None:
        stop_string = self._record.answers[0].stop_reason
        if finish_reason == "stop" and isinstance(stop_string, str):
            self._stop = {"stop_reason": "stop_sequence", "stop_sequence": stop_string}
        else:
            reason = {"tool_calls": "tool_use", "length": "max_tokens"}.get(finish_reason, "end_turn")
            self._stop = {"stop_reason": reason, "stop_sequence": None}
        self._events += {"type": "message_delta", "delta": self._stop, "usage": self._usage()}, {"type": "message_stop"}

    def _add_delta(self, segment: Segment, delta: Json) -> None:
        self._events.append({"type": "content_block_delta", "index": segment.index, "delta": delta})

    def _message(self, content: list[Json], usage: Json) -> Json:
        return {
            "id": self._record.telemetry.id,
            "type": "message",
            "role": "assistant",
            "model": self._record.answers[0].prompt.served_name,
            "content": content,
            **self._stop,
            "usage": usage,
        }

    def _usage_of_prompt(self) -> Json:
        """Clients add up the first three to get the prompt's length."""
        usage = self._record.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": 0,
        }

    def _usage(self) -> Json:
        usage = self._record.usage
        details = {"thinking_tokens": usage.reasoning_tokens}
        return self._usage_of_prompt() | {"output_tokens": usage.completion_tokens, "output_tokens_details": details}


def _block(segment: Segment, is_whole: bool) -> Json:
    """A block that is not whole is empty, as a stream opens it."""
    text = segment.text
    match segment.kind:
        case "reasoning":
            return {"type": "thinking", "thinking": text, "signature": _signature(text) if is_whole else ""}
        case "text":
            return {"type": "text", "text": text}
        case "call":
            return {"type": "tool_use", "id": segment.call.id, "name": segment.call.name, "input": _input(text or "{}")}


def _signature(thinking: str) -> str:
    """Clients drop a thinking block that has none. It is never checked."""
    return base64.b64encode(hashlib.sha256(thinking.encode()).digest()).decode()


def _input(arguments: str) -> Json:
    """It must be an object. Arguments that were cut short keep their whole members, as in the SDK's stream helper."""
    with contextlib.suppress(ValueError):
        if isinstance(value := pydantic_core.from_json(arguments, allow_partial=True), dict):
            return value
    return {"unparsed_arguments": arguments}
