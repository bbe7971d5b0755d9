"""The stream to one tokenizer, and the calls beside it."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, Protocol

import grpc

from ..common.errors import RequestError, unavailable
from ..common.reporter import Reporter
from ..common.request_limits import SHORT_PROMPT_BYTES
from ..protocol import inference_pb2, tokenizer_pb2, tokenizer_pb2_grpc
from .answer import Answer, Piece
from .link import Link, LinkBroken


class TextListener(Protocol):
    def check_tokenizer(self, info: tokenizer_pb2.TokenizerInfo) -> None:
        """Raise LinkBroken to turn the tokenizer away."""

    def on_text(self, answer: Answer, piece: Piece) -> None: ...

    def on_failure(self, answer: Answer, error: RequestError) -> None: ...


class TokenizerLink(Link):
    """One frame is under way at a time. Tokens that arrive meanwhile share the next, so frames grow with the load."""

    kind = "tokenizer"

    def __init__(self, address: str, reporter: Reporter, on_change: Callable[[], None], listener: TextListener) -> None:
        super().__init__(address, reporter, on_change)
        self.info = tokenizer_pb2.TokenizerInfo()
        self.answers: dict[int, Answer] = {}
        self._listener = listener
        self._stub = tokenizer_pb2_grpc.TokenizerStub(self._channel)
        self._outgoing = tokenizer_pb2.TokenFrame()
        self._waiting: dict[Answer, Piece] = {}
        # Long prompts wait here. In the tokenizer, each would hold one of the threads that short ones need.
        self._long_turn = asyncio.Lock()

    async def encode(self, text: inference_pb2.TokenizeRequest, max_tokens: int, is_context: bool) -> list[int]:
        async with self._long_turn if text.ByteSize() > SHORT_PROMPT_BYTES else contextlib.nullcontext():
            request = tokenizer_pb2.EncodeRequest(input=text, max_tokens=max_tokens, is_context=is_context)
            reply = await self._call(self._stub.Encode, request)
        if reply.HasField("refusal"):
            raise RequestError.from_proto(reply.refusal)
        return list(reply.token_ids)

    async def decode(self, request: inference_pb2.DetokenizeRequest) -> str:
        return str((await self._call(self._stub.Decode, request)).text)

    def push(self, answer: Answer, piece: Piece) -> None:
        """The listener gets the piece back with its text."""
        if answer.id not in self.answers:
            self.answers[answer.id] = answer
            self._outgoing.opened.append(answer.opening)
        if (earlier := self._waiting.setdefault(answer, piece)) is not piece:
            earlier.extend(piece)
        self._wake.set()

    def drop(self, answer: Answer) -> None:
        if self.answers.pop(answer.id, None):
            self._waiting.pop(answer, None)
            self._outgoing.dropped.append(answer.id)
            self._wake.set()

    async def _call(self, method: Any, request: Any) -> Any:
        try:
            return await method(request)
        except grpc.aio.AioRpcError as error:
            raise unavailable(f"the tokenizer failed ({error.code().name})") from None

    async def _converse(self) -> None:
        call = self._stub.Stream()
        call.add_done_callback(lambda _: self._wake.set())  # Or a tokenizer that died while idle would go unseen.
        try:
            info = (await _read(call)).info
            self._listener.check_tokenizer(info)
            self.info = info
            self._established()
            while await self._wake.wait():
                self._wake.clear()
                frame, pieces = self._take_frame()
                await call.write(frame)
                self._hand_back(pieces, frame, await _read(call))
        finally:
            call.cancel()

    def _take_frame(self) -> tuple[tokenizer_pb2.TokenFrame, dict[Answer, Piece]]:
        frame, pieces = self._outgoing, self._waiting
        self._outgoing, self._waiting = tokenizer_pb2.TokenFrame(), {}
        frame.ids.extend([answer.id for answer in pieces])
        frame.counts.extend([len(piece.token_ids) for piece in pieces.values()])
        frame.token_ids.extend([token for piece in pieces.values() for token in piece.token_ids])
        frame.ended.extend([answer.id for answer, piece in pieces.items() if piece.finish_reason])
        frame.spell.extend(
            {each.token_id for piece in pieces.values() if piece.logprobs for each in piece.each_logprob()}
        )
        return frame, pieces

    def _hand_back(
        self, pieces: dict[Answer, Piece], frame: tokenizer_pb2.TokenFrame, reply: tokenizer_pb2.TextFrame
    ) -> None:
        spellings, stopped = dict(zip(frame.spell, reply.spellings, strict=True)), dict(reply.stopped)
        for (answer, piece), text in zip(pieces.items(), reply.texts, strict=True):
            if answer.id not in self.answers:
                continue
            piece.text = text
            if piece.finish_reason:
                del self.answers[answer.id]
            if taken := stopped.get(answer.id):
                del piece.token_ids[taken:], piece.logprobs[taken:]
                piece.finish_reason = "stop"
            for logprob in piece.each_logprob() if piece.logprobs else ():
                logprob.utf8 = spellings[logprob.token_id]
                logprob.token = logprob.utf8.decode(errors="replace")
            self._listener.on_text(answer, piece)

    def _abandon(self) -> None:
        lost, self.answers = self.answers, {}
        self._outgoing, self._waiting = tokenizer_pb2.TokenFrame(), {}
        for answer in lost.values():
            self._listener.on_failure(answer, unavailable("the tokenizer that was serving this request was lost"))


async def _read(call: Any) -> tokenizer_pb2.TextFrame:
    frame: tokenizer_pb2.TextFrame = await call.read()
    if not isinstance(frame, tokenizer_pb2.TextFrame):
        raise LinkBroken("it closed the stream")
    return frame
