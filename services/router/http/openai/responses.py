"""Formats a request's answers as OpenAI's JSON, whole or as chunks. Long lists in it are lazy."""

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Generic

from ....protocol.common_pb2 import ToolCall
from ....protocol.inference_pb2 import Logprob, TokenLogprobs, Usage
from ...records.answer import Answer
from ...records.delta import Delta, join_calls
from ...records.logprobs import with_token_text
from ...records.request import RequestRecord
from ..reading.json_types import Json
from ..writing.lazy_json import lazy_if_long
from .declarations import ChatRequest, CompletionRequest, StreamOptions
from .requests import G

_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
_CONTINUATIONS = bytes(range(0x80, 0xC0))  # In UTF-8, the bytes that start no character.


class Responder(ABC, Generic[G]):
    """Formats one request's answers. Call either `whole`, or `opening` and then `chunks` for each delta in order."""

    _whole_object: str
    _chunk_object: str

    def __init__(self, fields: G, record: RequestRecord) -> None:
        self._fields, self._record = fields, record
        self._with_ids, self._with_logprobs = fields.return_token_ids, record.sampling.HasField("logprobs")
        options = fields.stream_options or StreamOptions()
        self.include_usage = bool(options.include_usage)
        has_running_usage = options.include_usage and options.continuous_usage_stats
        self._tokens_so_far = [0] * len(record.answers) if has_running_usage else None
        self._logprobs_per_token = 1 + max(record.sampling.logprobs, record.sampling.prompt_logprobs)
        self._envelope: Json = {
            "id": record.telemetry.id,
            "object": self._chunk_object if fields.stream else self._whole_object,
            "created": int(time.time()),
            "model": record.answers[0].prompt.served_name,
        }
        if self.include_usage:
            self._envelope["usage"] = None
        # Whether every chunk says something about its tokens besides their text.
        self.has_token_details = bool(self._with_ids or self._with_logprobs or has_running_usage)

    def opening(self) -> list[Json]:
        """Chunks that go out before any token."""
        return []

    @abstractmethod
    def chunks(self, answer: Answer, delta: Delta) -> list[Json]: ...

    @abstractmethod
    def whole(self, deltas: Sequence[Delta]) -> Json:
        """`deltas` has all of each answer, in order."""

    def usage_chunk(self) -> Json:
        return self._with_usage([])

    def _with_usage(self, choices: Iterable[Json]) -> Json:
        fingerprint = "+".join(dict.fromkeys(answer.fingerprint for answer in self._record.answers))
        usage = _usage(self._record.usage)
        return {**self._envelope, "system_fingerprint": fingerprint, "choices": choices, "usage": usage}

    def _streamed(self, answer: Answer, delta: Delta, choice: Json) -> Json:
        chunk = {**self._envelope, "choices": [choice]}
        if delta.finish_reason:
            chunk["system_fingerprint"] = answer.fingerprint
        if (so_far := self._tokens_so_far) is not None:
            so_far[answer.index] += len(delta.token_ids)
            prompt, own = len(answer.prompt.work.prompt_ids), so_far[answer.index]
            chunk["usage"] = {"prompt_tokens": prompt, "completion_tokens": own, "total_tokens": prompt + own}
        return chunk

    def _choice(self, answer: Answer, delta: Delta, key: str, content: Any, logprobs: Json | None) -> Json:
        choice = {
            "index": answer.index,
            key: content,
            "logprobs": logprobs,
            "finish_reason": delta.finish_reason or None,
        }
        if delta.finish_reason:
            choice["stop_reason"] = answer.stop_reason
        if self._with_ids:
            choice["token_ids"] = delta.token_ids
        return choice

    def _name(self, logprob: Logprob) -> str:
        return f"token_id:{logprob.token_id}" if self._fields.return_tokens_as_token_ids else logprob.token

    def _take_prompt_logprobs(self, answer: Answer) -> Sequence[TokenLogprobs]:
        scores, answer.prompt_logprobs = answer.prompt_logprobs, ()
        return scores

    def _by_token_id(self, answer: Answer, scores: Sequence[TokenLogprobs]) -> Iterable[Json | None]:
        """vLLM's shape for `prompt_logprobs`."""

        def describe(each: Logprob, rank: int) -> Json:
            return {"logprob": each.logprob, "rank": rank, "decoded_token": self._name(each)}

        def by_id(entry: TokenLogprobs) -> Json:
            own = {str(entry.chosen.token_id): describe(entry.chosen, entry.chosen.rank)}
            for rank, top in enumerate(entry.top, 1):
                own.setdefault(str(top.token_id), describe(top, rank))
            return own

        described = map(by_id, with_token_text(scores, answer.prompt.token_bytes))
        return lazy_if_long(itertools.chain([None], described), len(scores) * self._logprobs_per_token)


class CompletionResponder(Responder[CompletionRequest]):
    _whole_object, _chunk_object = "text_completion", "text_completion"

    def __init__(self, fields: CompletionRequest, record: RequestRecord, echoes: Sequence[str]) -> None:
        """`echoes` has each prompt's text, if it is to be echoed."""
        super().__init__(fields, record)
        self._echoes = echoes
        self._offsets: dict[int, int] = {}  # Where each begun choice's next token starts in its text.

    def chunks(self, answer: Answer, delta: Delta) -> list[Json]:
        if (offset := self._offsets.get(answer.index)) is None:
            choice, offset = self._first_choice(answer, delta), len(self._echo_of(answer))
        else:
            logprobs = self._logprobs(self._columns(delta.logprobs, offset), len(delta.logprobs))
            choice = self._choice(answer, delta, "text", delta.text, logprobs)
        self._offsets[answer.index] = offset + sum(_characters(entry.chosen.utf8) for entry in delta.logprobs)
        return [self._streamed(answer, delta, choice)]

    def whole(self, deltas: Sequence[Delta]) -> Json:
        return self._with_usage(_lazy_if_several(map(self._first_choice, self._record.answers, deltas), len(deltas)))

    def _echo_of(self, answer: Answer) -> str:
        return self._echoes[answer.index // self._record.n] if self._echoes else ""

    def _first_choice(self, answer: Answer, delta: Delta) -> Json:
        echo, scores = self._echo_of(answer), self._take_prompt_logprobs(answer)
        columns = self._columns(delta.logprobs, len(echo))
        if self._echoes and self._with_logprobs:
            columns = list(map(itertools.chain, self._echoed_columns(answer, scores, len(echo)), columns))
        logprobs = self._logprobs(columns, len(scores) + len(delta.logprobs))
        choice = self._choice(answer, delta, "text", echo + delta.text, logprobs)
        if self._with_ids:
            choice["prompt_token_ids"] = list(answer.prompt.work.prompt_ids)
        if self._fields.prompt_logprobs is not None:
            choice["prompt_logprobs"] = self._by_token_id(answer, scores)
        return choice

    def _logprobs(self, columns: list[Iterable[Any]], tokens: int) -> Json | None:
        if not self._with_logprobs:
            return None
        return {
            name: lazy_if_long(each, tokens * self._logprobs_per_token)
            for name, each in zip(_COLUMNS, columns, strict=True)
        }

    def _columns(self, entries: Iterable[TokenLogprobs], offset: int) -> list[Iterable[Any]]:
        return [
            (self._key(entry.chosen) for entry in entries),
            (entry.chosen.logprob for entry in entries),
            map(self._alternatives, entries),
            _offsets((entry.chosen.utf8 for entry in entries), offset),
        ]

    def _echoed_columns(self, answer: Answer, scores: Sequence[TokenLogprobs], length: int) -> list[Iterable[Any]]:
        """The prompt's first token has no logprob, since nothing predicts it. `length` is that of the prompt's text."""
        ids, table = answer.prompt.work.prompt_ids, answer.prompt.token_bytes or ()
        token_bytes = [table[token] for token in ids]
        # The tokenizer may have put BOS or a space in front, which the echoed text lacks.
        added = max(0, _characters(b"".join(token_bytes)) - length)
        own = (TokenLogprobs(chosen=Logprob(token_id=token)) for token in ids)
        return [
            (self._key(entry.chosen) for entry in with_token_text(own, table)),
            itertools.chain([None], (entry.chosen.logprob for entry in scores)),
            itertools.chain([None], map(self._alternatives, with_token_text(scores, table))),
            _offsets(token_bytes, -added),
        ]

    def _alternatives(self, entry: TokenLogprobs) -> Json:
        return {self._key(each): each.logprob for each in (*entry.top[: self._fields.logprobs], entry.chosen)}

    def _key(self, logprob: Logprob) -> str:
        has_bytes = logprob.utf8 and not self._fields.return_tokens_as_token_ids
        return distinct_name(logprob.utf8) if has_bytes else self._name(logprob)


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
        response = self._with_usage(_lazy_if_several(map(self._whole_choice, answers, deltas), len(deltas)))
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


def _lazy_if_several(choices: Iterator[Json], count: int) -> Iterable[Json]:
    """Each choice may repeat the whole prompt, so several are never built at once."""
    return choices if count > 1 else list(choices)


def _characters(utf8: bytes) -> int:
    """How many characters begin in these bytes."""
    return len(utf8.translate(None, _CONTINUATIONS))


def _offsets(token_bytes: Iterable[bytes], offset: int) -> Iterator[int]:
    for utf8 in token_bytes:
        yield max(0, offset)
        offset += _characters(utf8)


def distinct_name(utf8: bytes) -> str:
    """A token's name as a JSON key. Partial characters must not all become U+FFFD, so OpenAI writes bytes:\\xNN."""
    try:
        return utf8.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in utf8)


def _tool_call(call: ToolCall, arguments: str) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
