"""Formats an answer as a response with output items, whole or as events."""

import contextlib
import time
from typing import Any

from msgspec import DecodeError, Raw
from msgspec.json import decode, encode

from ....common.errors import RequestError
from ....protocol.inference_pb2 import Logprob, TokenLogprobs, Usage
from ...records.delta import Delta
from ...records.request import RequestRecord
from ..reading.json_types import Json
from ..translation.segments import Segment, SegmentWriter
from .custom_input import CustomInput
from .errors import describe_error
from .reasoning import pack_reasoning
from .requests import ParsedRequest
from .store import StoredItem
from .tools import ToolName

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "function": "fc", "custom": "ctc", "tool_search": "tsc"}
# For each kind of item that is streamed: the name of its events, and the field that has its whole text in the last.
_EVENTS = {
    "reasoning": ("reasoning_text", "text"),
    "text": ("output_text", "text"),
    "function": ("function_call_arguments", "arguments"),
    "custom": ("custom_tool_call_input", "input"),
}


class ResponseWriter(SegmentWriter):
    def __init__(self, id: str, parsed: ParsedRequest, record: RequestRecord | None) -> None:
        """A request that was refused has no record."""
        super().__init__()
        self._record, self.has_ended = record, False
        self.output: list[StoredItem] = []  # The items that are done.
        self._id, self._tool_names, self._packs_reasoning = id, parsed.tool_names, parsed.packs_reasoning
        self._fields: Json = {
            "id": id,
            "object": "response",
            "created_at": int(time.time()),
            "model": record.answers[0].prompt.served_name if record else parsed.request.model,
            "status": "in_progress",
            **dict.fromkeys(("completed_at", "error", "incomplete_details", "usage")),
            **parsed.repeated,
        }
        self._sequence_number = 0
        self._custom_input = CustomInput()
        self._unsent_logprobs, self._items_logprobs = list[Raw](), list[Raw]()

    @property
    def response(self) -> Json:
        """As it stands now."""
        return self._fields | {"output": [Raw(item.json) for item in self.output]}

    def begin(self) -> None:
        self._emit("created", response=self.response)
        self._emit("in_progress", response=self.response)

    def push(self, delta: Delta) -> None:
        """Only a message has logprobs. It gets those of every token up to its end, as a chat's choice does."""
        self._unsent_logprobs += map(_encode_logprobs, delta.logprobs)
        super().push(delta)

    def fail(self, error: RequestError) -> None:
        self._end("failed", status="failed", error=describe_error(error))

    def cancel(self) -> None:
        self._end("incomplete", status="cancelled")

    def _open(self, segment: Segment) -> None:
        self._custom_input, self._items_logprobs = CustomInput(), []
        self._emit("output_item.added", output_index=segment.index, item=self._item(segment, "in_progress"))
        if segment.kind != "call":
            self._emit("content_part.added", **self._place(segment), part=self._part(segment))

    def _add(self, segment: Segment, text: str) -> None:
        kind = self._kind(segment)
        if kind == "custom":
            text = self._custom_input.push(text)
        if text and kind in _EVENTS:
            logprobs = {"logprobs": self._take_logprobs()} if kind == "text" else {}
            self._emit(f"{_EVENTS[kind][0]}.delta", **self._place(segment), delta=text, **logprobs)

    def _close(self, segment: Segment, finish_reason: str) -> None:
        kind, place = self._kind(segment), self._place(segment)
        if kind == "text" and finish_reason:
            self._take_logprobs()
        if kind in _EVENTS:
            name, field = _EVENTS[kind]
            whole: Json = {field: self._custom_input.text if kind == "custom" else segment.text}
            self._emit(f"{name}.done", **place, **whole, **{"logprobs": self._items_logprobs} if kind == "text" else {})
        if segment.kind != "call":
            self._emit("content_part.done", **place, part=self._part(segment))
        is_whole = _as_object(segment.text) is not None if segment.kind == "call" else finish_reason != "length"
        item = self._item(segment, "completed" if is_whole else "incomplete")
        self.output.append(StoredItem(encode(item), item["id"]))
        self._emit("output_item.done", output_index=segment.index, item=Raw(self.output[-1].json))

    def _finish(self, finish_reason: str) -> None:
        if finish_reason == "length":
            self._end("incomplete", status="incomplete", incomplete_details={"reason": "max_output_tokens"})
        else:
            self._end("completed", status="completed", completed_at=int(time.time()))

    def _end(self, event: str, **fields: Any) -> None:
        self._fields |= fields | {"usage": _usage(self._record.usage) if self._record else None}
        self._emit(event, response=self.response)
        self.has_ended = True

    def _emit(self, name: str, **fields: Any) -> None:
        self._events.append({"type": f"response.{name}", "sequence_number": self._sequence_number, **fields})
        self._sequence_number += 1

    def _take_logprobs(self) -> list[Raw]:
        taken, self._unsent_logprobs = self._unsent_logprobs, []
        self._items_logprobs += taken
        return taken

    def _tool(self, segment: Segment) -> ToolName:
        """A model may call a tool that does not exist. The client then tells it so."""
        return self._tool_names.get(segment.call.name) or ToolName("function", segment.call.name)

    def _kind(self, segment: Segment) -> str:
        return self._tool(segment).kind if segment.kind == "call" else segment.kind

    def _place(self, segment: Segment) -> Json:
        item_id = f"{_ID_PREFIXES[self._kind(segment)]}_{self._id.partition('_')[2]}{segment.index:02x}"
        place = {"item_id": item_id, "output_index": segment.index}
        return place if segment.kind == "call" else place | {"content_index": 0}

    def _part(self, segment: Segment) -> Json:
        if segment.kind == "reasoning":
            return {"type": "reasoning_text", "text": segment.text}
        return {"type": "output_text", "text": segment.text, "annotations": [], "logprobs": [*self._items_logprobs]}

    def _item(self, segment: Segment, status: str) -> Json:
        item: Json = {"id": self._place(segment)["item_id"], "status": status}
        if segment.kind == "call":
            return item | self._call(segment)
        item["content"] = [] if status == "in_progress" else [self._part(segment)]
        if segment.kind == "text":
            return item | {"type": "message", "role": "assistant"}
        packed = pack_reasoning(segment.text) if self._packs_reasoning and segment.texts else None
        return item | {"type": "reasoning", "summary": [], "encrypted_content": packed}

    def _call(self, segment: Segment) -> Json:
        kind, name, namespace = self._tool(segment)
        if kind == "tool_search":
            arguments = _as_object(segment.text) or {}
            return {
                "type": "tool_search_call",
                "call_id": segment.call.id,
                "execution": "client",
                "arguments": arguments,
            }
        call = {"call_id": segment.call.id, "name": name} | ({"namespace": namespace} if namespace else {})
        if kind == "custom":
            return call | {"type": "custom_tool_call", "input": self._custom_input.text}
        return call | {"type": "function_call", "arguments": segment.text}


def _as_object(arguments: str) -> Json | None:
    with contextlib.suppress(DecodeError, RecursionError):
        return decode(arguments, type=Json)
    return None


def _encode_logprobs(entry: TokenLogprobs) -> Raw:
    def describe(each: Logprob) -> Json:
        return {"token": each.token, "logprob": each.logprob, "bytes": list(each.utf8)}

    return Raw(encode(describe(entry.chosen) | {"top_logprobs": [describe(top) for top in entry.top]}))


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.total_tokens,
    }
