"""From a request's answers to OpenAI's JSON, whole or as chunks. A long list in it is an iterator."""

import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Generic

from ...protocol.common_pb2 import ToolCall
from ...protocol.inference_pb2 import Logprob, TokenLogprobs, Usage
from ..answer import Answer, Generation, Piece, join_calls
from ..logprobs import spelled
from .declarations import ChatRequest, CompletionRequest, Json, StreamOptions
from .long_json import listed
from .requests import G

_COLUMNS = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
_CONTINUATIONS = bytes(range(0x80, 0xC0))  # In UTF-8, the bytes that start no character.


class Responder(ABC, Generic[G]):
    """Formats one request's answers. Call either `whole`, or `opening` and then `chunks` for each piece in order."""

    _whole_object: str
    _chunk_object: str

    def __init__(self, fields: G, generation: Generation) -> None:
        self._fields, self._generation = fields, generation
        self._with_ids, self._with_logprobs = fields.return_token_ids, generation.sampling.HasField("logprobs")
        options = fields.stream_options or StreamOptions()
        self.include_usage = bool(options.include_usage)
        self._tokens_so_far = [0] * len(generation.answers) if options.continuous_usage_stats else None
        self._cost = 1 + max(
            generation.sampling.logprobs, generation.sampling.prompt_logprobs
        )  # Of a token's logprobs.
        self._envelope: Json = {
            "id": generation.observation.id,
            "object": self._chunk_object if fields.stream else self._whole_object,
            "created": int(time.time()),
            "model": generation.answers[0].prompt.model,
        }
        if self.include_usage:
            self._envelope["usage"] = None
        else:
            self._tokens_so_far = None
        self.tells_of_tokens = bool(self._with_ids or self._with_logprobs or self._tokens_so_far)  # In every chunk.

    def opening(self) -> list[Json]:
        """Chunks that go out before any token."""
        return []

    @abstractmethod
    def chunks(self, answer: Answer, piece: Piece) -> list[Json]: ...

    @abstractmethod
    def whole(self, pieces: Sequence[Piece]) -> Json:
        """They are the answers', in order."""

    def usage_chunk(self) -> Json:
        return self._closed([])

    def _closed(self, choices: Iterable[Json]) -> Json:
        fingerprint = "+".join(dict.fromkeys(answer.fingerprint for answer in self._generation.answers))
        usage = _usage(self._generation.usage)
        return {**self._envelope, "system_fingerprint": fingerprint, "choices": choices, "usage": usage}

    def _streamed(self, answer: Answer, piece: Piece, choice: Json) -> Json:
        chunk = {**self._envelope, "choices": [choice]}
        if piece.finish_reason:
            chunk["system_fingerprint"] = answer.fingerprint
        if (so_far := self._tokens_so_far) is not None:
            so_far[answer.index] += len(piece.token_ids)
            prompt, own = len(answer.prompt.work.prompt_ids), so_far[answer.index]
            chunk["usage"] = {"prompt_tokens": prompt, "completion_tokens": own, "total_tokens": prompt + own}
        return chunk

    def _choice(self, answer: Answer, piece: Piece, key: str, content: Any, logprobs: Json | None) -> Json:
        choice = {
            "index": answer.index,
            key: content,
            "logprobs": logprobs,
            "finish_reason": piece.finish_reason or None,
        }
        if piece.finish_reason:
            choice["stop_reason"] = answer.stop_reason
        if self._with_ids:
            choice["token_ids"] = piece.token_ids
        return choice

    def _name(self, logprob: Logprob) -> str:
        return f"token_id:{logprob.token_id}" if self._fields.return_tokens_as_token_ids else logprob.token

    def _take_scores(self, answer: Answer) -> Sequence[TokenLogprobs]:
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

        described = map(by_id, spelled(scores, answer.prompt.token_bytes))
        return listed(itertools.chain([None], described), len(scores) * self._cost)


class CompletionResponder(Responder[CompletionRequest]):
    _whole_object, _chunk_object = "text_completion", "text_completion"

    def __init__(self, fields: CompletionRequest, generation: Generation, echoes: Sequence[str]) -> None:
        """`echoes` has each prompt's text, if it is to be echoed."""
        super().__init__(fields, generation)
        self._echoes = echoes
        self._offsets: dict[int, int] = {}  # Where each begun choice's next token starts in its text.

    def chunks(self, answer: Answer, piece: Piece) -> list[Json]:
        if (offset := self._offsets.get(answer.index)) is None:
            choice, offset = self._first_choice(answer, piece), len(self._echo_of(answer))
        else:
            logprobs = self._logprobs(self._columns(piece.logprobs, offset), len(piece.logprobs))
            choice = self._choice(answer, piece, "text", piece.text, logprobs)
        self._offsets[answer.index] = offset + sum(_characters(entry.chosen.utf8) for entry in piece.logprobs)
        return [self._streamed(answer, piece, choice)]

    def whole(self, pieces: Sequence[Piece]) -> Json:
        return self._closed(_one_by_one(map(self._first_choice, self._generation.answers, pieces), len(pieces)))

    def _echo_of(self, answer: Answer) -> str:
        return self._echoes[answer.index // self._generation.n] if self._echoes else ""

    def _first_choice(self, answer: Answer, piece: Piece) -> Json:
        echo, scores = self._echo_of(answer), self._take_scores(answer)
        columns = self._columns(piece.logprobs, len(echo))
        if self._echoes and self._with_logprobs:
            columns = list(map(itertools.chain, self._echoed_columns(answer, scores, len(echo)), columns))
        logprobs = self._logprobs(columns, len(scores) + len(piece.logprobs))
        choice = self._choice(answer, piece, "text", echo + piece.text, logprobs)
        if self._with_ids:
            choice["prompt_token_ids"] = list(answer.prompt.work.prompt_ids)
        if self._fields.prompt_logprobs is not None:
            choice["prompt_logprobs"] = self._by_token_id(answer, scores)
        return choice

    def _logprobs(self, columns: list[Iterable[Any]], tokens: int) -> Json | None:
        if not self._with_logprobs:
            return None
        return {name: listed(each, tokens * self._cost) for name, each in zip(_COLUMNS, columns, strict=True)}

    def _columns(self, entries: Iterable[TokenLogprobs], offset: int) -> list[Iterable[Any]]:
        return [
            (self._key(entry.chosen) for entry in entries),
            (entry.chosen.logprob for entry in entries),
            map(self._alternatives, entries),
            _offsets((entry.chosen.utf8 for entry in entries), offset),
        ]

    def _echoed_columns(self, answer: Answer, scores: Sequence[TokenLogprobs], length: int) -> list[Iterable[Any]]:
        """Nothing comes before the first token to predict it. `length` is that of the prompt's text."""
        ids, table = answer.prompt.work.prompt_ids, answer.prompt.token_bytes or ()
        token_bytes = [table[token] for token in ids]
        added = max(0, _characters(b"".join(token_bytes)) - length)  # By the tokenizer, in front: BOS, or a space.
        own = (TokenLogprobs(chosen=Logprob(token_id=token)) for token in ids)
        return [
            (self._key(entry.chosen) for entry in spelled(own, table)),
            itertools.chain([None], (entry.chosen.logprob for entry in scores)),
            itertools.chain([None], map(self._alternatives, spelled(scores, table))),
            _offsets(token_bytes, -added),
        ]

    def _alternatives(self, entry: TokenLogprobs) -> Json:
        return {self._key(each): each.logprob for each in (*entry.top[: self._fields.logprobs], entry.chosen)}

    def _key(self, logprob: Logprob) -> str:
        is_spelled = logprob.utf8 and not self._fields.return_tokens_as_token_ids
        return distinct_name(logprob.utf8) if is_spelled else self._name(logprob)


class ChatResponder(Responder[ChatRequest]):
    _whole_object, _chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, fields: ChatRequest, generation: Generation) -> None:
        super().__init__(fields, generation)
        last = fields.messages[-1]
        continues = fields.continue_final_message or fields.add_generation_prompt is False
        self._role = last.role if continues else "assistant"
        self._echo = str(last.content) if fields.echo and last.role == self._role else ""
        self._scores_are_due = fields.prompt_logprobs is not None

    def opening(self) -> list[Json]:
        delta, nothing = {"role": self._role, "content": self._echo}, Piece()
        answers = self._generation.answers
        chunks = [self._streamed(each, nothing, self._choice(each, nothing, "delta", delta, None)) for each in answers]
        if self._with_ids:
            chunks[0]["prompt_token_ids"] = list(answers[0].prompt.work.prompt_ids)
        return chunks

    def chunks(self, answer: Answer, piece: Piece) -> list[Json]:
        """As in OpenAI's streams, a chunk has one thing to say, however many tokens the piece has joined.

        Its client misses the end of a call that begins in the last chunk, and applications read one field of a delta.
        """
        deltas = self._deltas(piece)
        if deltas and piece.finish_reason:
            said, end = replace(piece, finish_reason=""), Piece(finish_reason=piece.finish_reason)
            return self._chunks_of(answer, said, deltas) + self._chunks_of(answer, end, [])
        return self._chunks_of(answer, piece, deltas)

    def whole(self, pieces: Sequence[Piece]) -> Json:
        answers = self._generation.answers
        response = self._closed(_one_by_one(map(self._whole_choice, answers, pieces), len(pieces)))
        if self._with_ids:
            response["prompt_token_ids"] = list(answers[0].prompt.work.prompt_ids)
        if self._scores_are_due:
            response["prompt_logprobs"] = self._by_token_id(answers[0], self._take_scores(answers[0]))
        return response

    def _whole_choice(self, answer: Answer, piece: Piece) -> Json:
        content = self._echo + piece.text or (None if piece.tool_calls else "")
        message = {"role": self._role, "content": content, **self._reasoning(piece)}
        if piece.tool_calls:
            message["tool_calls"] = [_tool_call(call, call.arguments) for call in join_calls(piece.tool_calls)]
        logprobs = self._logprobs(piece.logprobs) if self._with_logprobs else None
        return self._choice(answer, piece, "message", message, logprobs)

    def _deltas(self, piece: Piece) -> list[Json]:
        deltas = [reasoning] if (reasoning := self._reasoning(piece)) else []
        if piece.text:
            deltas.append({"content": piece.text})
        for call in join_calls(piece.tool_calls) if piece.tool_calls else ():
            if call.id:  # Clients join every string of a call's entries, so only its first has its id and its name.
                deltas.append({"tool_calls": [{"index": call.index, **_tool_call(call, "")}]})
            if call.arguments:
                deltas.append({"tool_calls": [{"index": call.index, "function": {"arguments": call.arguments}}]})
        return deltas

    def _chunks_of(self, answer: Answer, piece: Piece, deltas: list[Json]) -> list[Json]:
        """The first has the piece's tokens."""
        chunks: list[Json] = []
        for delta in deltas or [{"content": ""}]:
            own = Piece() if chunks else piece
            logprobs = self._logprobs(own.logprobs) if self._with_logprobs else None
            chunks.append(self._streamed(answer, own, self._choice(answer, own, "delta", delta, logprobs)))
        if self._scores_are_due:
            self._scores_are_due = False
            chunks[0]["prompt_logprobs"] = self._by_token_id(answer, self._take_scores(answer))
        answer.prompt_logprobs = ()  # The choices share a prompt, whose scores are sent once.
        return chunks

    def _reasoning(self, piece: Piece) -> Json:
        is_given = piece.reasoning and self._fields.include_reasoning is not False
        return dict.fromkeys(("reasoning", "reasoning_content"), piece.reasoning) if is_given else {}

    def _logprobs(self, entries: list[TokenLogprobs]) -> Json:
        def describe(each: Logprob) -> Json:
            return {"token": self._name(each), "logprob": each.logprob, "bytes": list(each.utf8)}

        described = (describe(e.chosen) | {"top_logprobs": [describe(top) for top in e.top]} for e in entries)
        return {"content": listed(described, len(entries) * self._cost)}


def _one_by_one(choices: Iterator[Json], count: int) -> Iterable[Json]:
    """Each may repeat the whole prompt."""
    return choices if count > 1 else list(choices)


def _characters(utf8: bytes) -> int:
    """How many it starts."""
    return len(utf8.translate(None, _CONTINUATIONS))


def _offsets(token_bytes: Iterable[bytes], offset: int) -> Iterator[int]:
    for utf8 in token_bytes:
        yield max(0, offset)
        offset += _characters(utf8)


def distinct_name(utf8: bytes) -> str:
    """These names are keys, so parts of characters must not all read U+FFFD. OpenAI writes them as bytes:\\xNN."""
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
