"""From an answer's pieces to OpenAI's JSON, whole or as chunks."""

import time
from abc import ABC, abstractmethod
from typing import Any

from ...protocol import inference_pb2
from ..answer import Answer, Piece
from .requests import HttpRequest

Json = dict[str, Any]


class Responder(ABC):
    """Formats one answer. Call either `whole`, or `opening` and then `chunk` for each piece in order."""

    _whole_object: str
    _chunk_object: str

    def __init__(self, request: HttpRequest, answer: Answer) -> None:
        self._answer, self._with_ids = answer, request.return_token_ids
        self._with_logprobs = request.generate.sampling.HasField("logprobs")
        self._envelope: Json = {
            "id": answer.observation.id,
            "object": self._chunk_object if request.stream else self._whole_object,
            "created": int(time.time()),
            "model": answer.model,
        }
        if request.include_usage:
            self._envelope["usage"] = None
        self._prompt_ids_due = request.return_token_ids

    def opening(self) -> list[Json]:
        """Chunks that go out before any token."""
        return []

    def chunk(self, piece: Piece) -> Json:
        return self._wrap(self._content(piece, streamed=True), piece)

    def whole(self, piece: Piece) -> Json:
        return self._wrap(self._content(piece, streamed=False), piece) | {"usage": self._usage()}

    def usage_chunk(self) -> Json:
        return self._envelope | {"choices": [], "usage": self._usage()}

    @abstractmethod
    def _content(self, piece: Piece, streamed: bool) -> Json: ...

    @abstractmethod
    def _logprobs(self, entries: list[inference_pb2.TokenLogprobs]) -> Json: ...

    @abstractmethod
    def _holder_of_prompt_ids(self, response: Json) -> Json: ...

    def _wrap(self, content: Json, piece: Piece) -> Json:
        logprobs = self._logprobs(piece.logprobs) if self._with_logprobs and piece.token_ids else None
        choice = {"index": 0, **content, "logprobs": logprobs, "finish_reason": piece.finish_reason or None}
        response = {**self._envelope, "choices": [choice]}
        if self._with_ids:
            choice["token_ids"] = piece.token_ids
        if self._prompt_ids_due:
            self._holder_of_prompt_ids(response)["prompt_token_ids"] = list(self._answer.work.prompt_ids)
            self._prompt_ids_due = False
        return response

    def _usage(self) -> Json:
        usage = self._answer.usage
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.total_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }


class CompletionResponder(Responder):
    _whole_object, _chunk_object = "text_completion", "text_completion"
    _offset = 0

    def _content(self, piece: Piece, streamed: bool) -> Json:
        return {"text": piece.text}

    def _logprobs(self, entries: list[inference_pb2.TokenLogprobs]) -> Json:
        offsets, tops = [], []
        for entry in entries:
            offsets.append(self._offset)
            self._offset += sum(byte & 0xC0 != 0x80 for byte in entry.chosen.utf8)  # The characters that it starts.
            tops.append({_distinct_name(each): each.logprob for each in (*entry.top, entry.chosen)})
        return {
            "tokens": [_distinct_name(entry.chosen) for entry in entries],
            "token_logprobs": [entry.chosen.logprob for entry in entries],
            "top_logprobs": tops,
            "text_offset": offsets,
        }

    def _holder_of_prompt_ids(self, response: Json) -> Json:
        choice: Json = response["choices"][0]
        return choice


class ChatResponder(Responder):
    _whole_object, _chunk_object = "chat.completion", "chat.completion.chunk"

    def opening(self) -> list[Json]:
        return [self._wrap({"delta": {"role": "assistant", "content": ""}}, Piece())]

    def _content(self, piece: Piece, streamed: bool) -> Json:
        if streamed:
            return {"delta": {"content": piece.text}}
        return {"message": {"role": "assistant", "content": piece.text}}

    def _logprobs(self, entries: list[inference_pb2.TokenLogprobs]) -> Json:
        def describe(each: inference_pb2.Logprob) -> Json:
            return {"token": each.token, "logprob": each.logprob, "bytes": list(each.utf8)}

        return {"content": [describe(e.chosen) | {"top_logprobs": [describe(top) for top in e.top]} for e in entries]}

    def _holder_of_prompt_ids(self, response: Json) -> Json:
        return response


def _distinct_name(logprob: inference_pb2.Logprob) -> str:
    """These names are keys, so parts of characters must not all read U+FFFD. OpenAI writes them as bytes:\\xNN."""
    if not logprob.utf8 or logprob.token.encode() == logprob.utf8:
        return logprob.token
    return "bytes:" + "".join(f"\\x{byte:02x}" for byte in logprob.utf8)
