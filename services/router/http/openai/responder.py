"""Formats a request's answers as OpenAI's JSON, whole or as chunks. Long lists in it are lazy."""

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Generic

from ....protocol.inference_pb2 import Logprob, TokenLogprobs, Usage
from ...records.answer import Answer
from ...records.delta import Delta
from ...records.logprobs import with_token_text
from ...records.request import RequestRecord
from ..reading.json_types import Json
from ..writing.lazy_json import lazy_if_long
from .declarations import StreamOptions
from .requests import G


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
        usage = describe_usage(self._record.usage)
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


def lazy_if_several(choices: Iterator[Json], count: int) -> Iterable[Json]:
    """Each choice may repeat the whole prompt, so several are never built at once."""
    return choices if count > 1 else list(choices)


def describe_usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
    }
