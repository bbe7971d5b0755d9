"""From a request's answers to OpenAI's JSON, whole or as chunks."""

import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Generic

from ...protocol.common_pb2 import ToolCall
from ...protocol.inference_pb2 import Logprob, TokenLogprobs, Usage
from ..answer import Answer, Generation, Piece, join_calls
from ..logprobs import spell
from .declarations import ChatRequest, CompletionRequest, Json, StreamOptions
from .requests import G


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

    def _closed(self, choices: list[Json]) -> Json:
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
        spell(scores, answer.prompt.token_bytes)
        return scores

    def _by_token_id(self, scores: Sequence[TokenLogprobs]) -> list[Json | None]:
        """vLLM's shape for `prompt_logprobs`."""

        def describe(each: Logprob, rank: int) -> Json:
            return {"logprob": each.logprob, "rank": rank, "decoded_token": self._name(each)}

        described: list[Json | None] = [None]
        for entry in scores:
            own = {str(entry.chosen.token_id): describe(entry.chosen, entry.chosen.rank)}
            for rank, top in enumerate(entry.top, 1):
                own.setdefault(str(top.token_id), describe(top, rank))
            described.append(own)
        return described


class CompletionResponder(Responder[CompletionRequest]):
    _whole_object, _chunk_object = "text_completion", "text_completion"

    def __init__(self, fields: CompletionRequest, generation: Generation, echoes: Sequence[str]) -> None:
        """`echoes` has each prompt's text, if it is to be echoed."""
        super().__init__(fields, generation)
        self._echoes = echoes
        self._offsets: dict[int, int] = {}  # Where each begun choice's next token starts in its text.

    def chunks(self, answer: Answer, piece: Piece) -> list[Json]:
        return [self._streamed(answer, piece, self._next_choice(answer, piece))]

    def whole(self, pieces: Sequence[Piece]) -> Json:
        return self._closed(list(map(self._next_choice, self._generation.answers, pieces)))

    def _next_choice(self, answer: Answer, piece: Piece) -> Json:
        if answer.index not in self._offsets:
            return self._first_choice(answer, piece)
        logprobs = self._logprobs(answer, piece.logprobs) if self._with_logprobs else None
        return self._choice(answer, piece, "text", piece.text, logprobs)

    def _first_choice(self, answer: Answer, piece: Piece) -> Json:
        echo = self._echoes[answer.index // self._generation.n] if self._echoes else ""
        scores = self._take_scores(answer)
        echoed = self._echoed_logprobs(answer, scores, len(echo)) if self._echoes and self._with_logprobs else None
        self._offsets[answer.index] = len(echo)
        choice = self._next_choice(answer, piece)
        choice["text"] = echo + piece.text
        if echoed:
            choice["logprobs"] = {name: [*echoed[name], *own] for name, own in choice["logprobs"].items()}
        if self._with_ids:
            choice["prompt_token_ids"] = list(answer.prompt.work.prompt_ids)
        if self._fields.prompt_logprobs is not None:
            choice["prompt_logprobs"] = self._by_token_id(scores)
        return choice

    def _echoed_logprobs(self, answer: Answer, scores: Sequence[TokenLogprobs], length: int) -> Json:
        """Nothing comes before the first token to predict it. `length` is that of the prompt's text."""
        first = TokenLogprobs(chosen=Logprob(token_id=answer.prompt.work.prompt_ids[0]))
        spell([first], answer.prompt.token_bytes)
        self._offsets[answer.index] = 0
        logprobs = self._logprobs(answer, [first, *scores])
        logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
        added = max(0, self._offsets[answer.index] - length)  # By the tokenizer, in front: BOS, or a space.
        logprobs["text_offset"] = [max(0, offset - added) for offset in logprobs["text_offset"]]
        return logprobs

    def _logprobs(self, answer: Answer, entries: Sequence[TokenLogprobs]) -> Json:
        offset, offsets, tops, most = self._offsets[answer.index], [], [], self._fields.logprobs
        for entry in entries:
            offsets.append(offset)
            offset += sum(byte & 0xC0 != 0x80 for byte in entry.chosen.utf8)  # The characters that it starts.
            tops.append({self._key(each): each.logprob for each in (*entry.top[:most], entry.chosen)})
        self._offsets[answer.index] = offset
        return {
            "tokens": [self._key(entry.chosen) for entry in entries],
            "token_logprobs": [entry.chosen.logprob for entry in entries],
            "top_logprobs": tops,
            "text_offset": offsets,
        }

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
        answers, choices = self._generation.answers, []
        for answer, piece in zip(answers, pieces, strict=True):
            content = self._echo + piece.text or (None if piece.tool_calls else "")
            message = {"role": self._role, "content": content, **self._reasoning(piece)}
            if piece.tool_calls:
                message["tool_calls"] = [_tool_call(call, call.arguments) for call in join_calls(piece.tool_calls)]
            logprobs = self._logprobs(piece.logprobs) if self._with_logprobs else None
            choices.append(self._choice(answer, piece, "message", message, logprobs))
        response = self._closed(choices)
        if self._with_ids:
            response["prompt_token_ids"] = list(answers[0].prompt.work.prompt_ids)
        if self._scores_are_due:
            response["prompt_logprobs"] = self._by_token_id(self._take_scores(answers[0]))
        return response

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
            self._scores_are_due, chunks[0]["prompt_logprobs"] = False, self._by_token_id(self._take_scores(answer))
        answer.prompt_logprobs = ()  # The choices share a prompt, whose scores are sent once.
        return chunks

    def _reasoning(self, piece: Piece) -> Json:
        is_given = piece.reasoning and self._fields.include_reasoning is not False
        return dict.fromkeys(("reasoning", "reasoning_content"), piece.reasoning) if is_given else {}

    def _logprobs(self, entries: list[TokenLogprobs]) -> Json:
        def describe(each: Logprob) -> Json:
            return {"token": self._name(each), "logprob": each.logprob, "bytes": list(each.utf8)}

        return {"content": [describe(e.chosen) | {"top_logprobs": [describe(top) for top in e.top]} for e in entries]}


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
