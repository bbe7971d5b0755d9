"""The choices and chunks of /v1/completions."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ....protocol.inference_pb2 import Logprob, TokenLogprobs
from ...records.answer import Answer
from ...records.delta import Delta
from ...records.logprobs import with_token_text
from ...records.request import RequestRecord
from ..reading.json_types import Json
from ..writing.lazy_json import lazy_if_long
from .declarations import CompletionRequest
from .responder import Responder, lazy_if_several

_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
_CONTINUATIONS = bytes(range(0x80, 0xC0))  # In UTF-8, the bytes that start no character.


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
        return self._with_usage(lazy_if_several(map(self._first_choice, self._record.answers, deltas), len(deltas)))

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
