"""The choices and chunks of /v1/chat/completions."""

from collections.abc import Sequence
from dataclasses import replace

from ....protocol.common_pb2 import ToolCall
from ....protocol.inference_pb2 import Logprob, TokenLogprobs
from ...records.answer import Answer
from ...records.delta import Delta, join_calls
from ...records.request import RequestRecord
from ..reading.json_types import Json
from ..writing.lazy_json import lazy_if_long
from .declarations import ChatRequest
from .responder import Responder, lazy_if_several


class ChatResponder(Responder[ChatRequest]):
    _whole_object, _chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, fields: ChatRequest, record: RequestRecord) -> None:
        super().__init__(fields, record)
        last = fields.messages[-1]
        continues = fields.continue_final_message or fields.add_generation_prompt is False
        self._role = last.role if continues else "assistant"
        self._echo = str(last.content) if fields.echo and last.role == self._role else ""
        self._prompt_logprobs_are_due = fields.prompt_logprobs is not None

    def opening(self) -> list[Json]:
        change, nothing = {"role": self._role, "content": self._echo}, Delta()
        answers = self._record.answers
        chunks = [self._streamed(each, nothing, self._choice(each, nothing, "delta", change, None)) for each in answers]
        if self._with_ids:
            chunks[0]["prompt_token_ids"] = list(answers[0].prompt.work.prompt_ids)
        return chunks

    def chunks(self, answer: Answer, delta: Delta) -> list[Json]:
        """As in OpenAI's streams, reasoning, content, each step of a tool call and the finish get separate chunks.

        OpenAI's client misses the end of a call that begins in the last chunk, and applications often read only one
        field of a chunk.
        """
        changes = self._changes(delta)
        if changes and delta.finish_reason:
            said, end = replace(delta, finish_reason=""), Delta(finish_reason=delta.finish_reason)
            return self._chunks_of(answer, said, changes) + self._chunks_of(answer, end, [])
        return self._chunks_of(answer, delta, changes)

    def whole(self, deltas: Sequence[Delta]) -> Json:
        answers = self._record.answers
        response = self._with_usage(lazy_if_several(map(self._whole_choice, answers, deltas), len(deltas)))
        if self._with_ids:
            response["prompt_token_ids"] = list(answers[0].prompt.work.prompt_ids)
        if self._prompt_logprobs_are_due:
            response["prompt_logprobs"] = self._by_token_id(answers[0], self._take_prompt_logprobs(answers[0]))
        return response

    def _whole_choice(self, answer: Answer, delta: Delta) -> Json:
        content = self._echo + delta.text or (None if delta.tool_calls else "")
        message = {"role": self._role, "content": content, **self._reasoning(delta)}
        if delta.tool_calls:
            message["tool_calls"] = [_tool_call(call, call.arguments) for call in join_calls(delta.tool_calls)]
        logprobs = self._logprobs(delta.logprobs) if self._with_logprobs else None
        return self._choice(answer, delta, "message", message, logprobs)

    def _changes(self, delta: Delta) -> list[Json]:
        """The `delta` object of each chunk."""
        changes = [reasoning] if (reasoning := self._reasoning(delta)) else []
        if delta.text:
            changes.append({"content": delta.text})
        for call in join_calls(delta.tool_calls) if delta.tool_calls else ():
            if call.id:  # Clients join every string of a call's entries, so only its first has its id and its name.
                changes.append({"tool_calls": [{"index": call.index, **_tool_call(call, "")}]})
            if call.arguments:
                changes.append({"tool_calls": [{"index": call.index, "function": {"arguments": call.arguments}}]})
        return changes

    def _chunks_of(self, answer: Answer, delta: Delta, changes: list[Json]) -> list[Json]:
        """The first chunk gets the delta's token ids and logprobs."""
        chunks: list[Json] = []
        for change in changes or [{"content": ""}]:
            own = Delta() if chunks else delta
            logprobs = self._logprobs(own.logprobs) if self._with_logprobs else None
            chunks.append(self._streamed(answer, own, self._choice(answer, own, "delta", change, logprobs)))
        if self._prompt_logprobs_are_due:
            self._prompt_logprobs_are_due = False
            chunks[0]["prompt_logprobs"] = self._by_token_id(answer, self._take_prompt_logprobs(answer))
        answer.prompt_logprobs = ()  # The choices share a prompt, whose logprobs are sent once.
        return chunks

    def _reasoning(self, delta: Delta) -> Json:
        is_given = delta.reasoning and self._fields.include_reasoning is not False
        return dict.fromkeys(("reasoning", "reasoning_content"), delta.reasoning) if is_given else {}

    def _logprobs(self, entries: list[TokenLogprobs]) -> Json:
        def describe(each: Logprob) -> Json:
            return {"token": self._name(each), "logprob": each.logprob, "bytes": list(each.utf8)}

        described = (describe(e.chosen) | {"top_logprobs": [describe(top) for top in e.top]} for e in entries)
        return {"content": lazy_if_long(described, len(entries) * self._logprobs_per_token)}


def _tool_call(call: ToolCall, arguments: str) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
