"""The stream to one tokenizer, and the calls beside it."""

import asyncio
import contextlib
from typing import Any, Protocol

import grpc

from ..common.errors import Failure, RequestError
from ..common.request_limits import SHORT_PROMPT_BYTES
from ..protocol import tokenizer_pb2, tokenizer_pb2_grpc
from .agreement import text_rules
from .answer import Answer, Piece
from .link import Link, LinkContext

_CONNECTION_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


class TokenizerLost(Exception):
    """A call got no answer, and may be made again."""

    def __init__(self, crash: object | None) -> None:
        """`crash` is the same for all calls that one death cut off. It is None if this call cannot have caused it."""
        self.crash = crash


class TextListener(Protocol):
    def on_enough(self, answer: Answer) -> None:
        """`Answer.deliver` has returned True."""

    def on_tokenizer_lost(self, answer: Answer, textless: Piece | None) -> None: ...


class TokenizerLink(Link):
    """One frame is under way at a time. Tokens that arrive meanwhile share the next, so frames grow with the load."""

    kind = "tokenizer"

    def __init__(self, address: str, name: str, context: LinkContext, listener: TextListener) -> None:
        super().__init__(address, name, context)
        self.info = tokenizer_pb2.TokenizerInfo()
        self.text_rules = ""
        self._listener = listener
        self._stub = tokenizer_pb2_grpc.TokenizerStub(self._channel)
        self._outgoing = tokenizer_pb2.TokenFrame()
        self._waiting: dict[Answer, Piece] = {}
        self._under_way: dict[Answer, Piece] = {}
        self._calls: set[Any] = set()
        self._session = self._drained_session = object()
        # Long prompts wait here. In the tokenizer, each would hold one of the threads that short ones need.
        self._long_turn = asyncio.Lock()

    @property
    def load(self) -> int:
        return len(self.answers) + len(self._calls)

    async def call(self, method: str, request: Any) -> Any:
        is_long = method == "Encode" and request.ByteSize() > SHORT_PROMPT_BYTES
        async with self._long_turn if is_long else contextlib.nullcontext():
            if not self.open:
                raise TokenizerLost(None)
            session, call = self._session, getattr(self._stub, method)(request, metadata=self._context.metadata)
            self._calls.add(call)
            try:
                return await call
            except grpc.aio.AioRpcError as error:
                if error.code() not in _CONNECTION_CODES:
                    raise RequestError("", f"the tokenizer failed ({error.code().name})", Failure.INTERNAL) from None
            except asyncio.CancelledError:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
            finally:
                self._calls.discard(call)
            raise TokenizerLost(None if self.leaving or session is self._drained_session else session)

    def push(self, answer: Answer, piece: Piece) -> None:
        """The answer gets the piece back with its text."""
        if answer.id not in self.answers:
            self.answers[answer.id] = answer
            self._outgoing.opened.append(answer.opening)
            self._outgoing.opened[-1].replayed_ids.extend(answer.generated[: answer.delivered])
        if (earlier := self._waiting.setdefault(answer, piece)) is not piece:
            earlier.extend(piece)
        self._wake.set()

    def drop(self, answer: Answer) -> Piece | None:
        """Return the tokens that have not got their text."""
        if self.answers.pop(answer.id, None) is None:
            return None
        self._outgoing.dropped.append(answer.id)
        self._wake.set()
        earlier, later = self._under_way.get(answer), self._waiting.pop(answer, None)
        if earlier and later:
            earlier.extend(later)
        return earlier or later

    def _beat(self) -> None:
        if not self._calls:
            super()._beat()
        self._wake.set()

    async def _converse(self) -> None:
        call = self._stub.Stream(metadata=self._context.metadata)
        call.add_done_callback(lambda _: self._wake.set())
        try:
            self.info = (await self._read(call)).info
            self.text_rules, self._session = text_rules(self.info), object()
            self._established()
            while await self._wake.wait():
                self._wake.clear()
                frame = self._take_frame()
                await call.write(frame)
                reply = await self._read(call)
                self._hand_back(frame, reply)
                if reply.leaving:
                    self._leave()
        finally:
            call.cancel()

    def _take_frame(self) -> tokenizer_pb2.TokenFrame:
        frame, pieces = self._outgoing, self._waiting
        self._outgoing, self._waiting, self._under_way = tokenizer_pb2.TokenFrame(), {}, pieces
        frame.ids.extend([answer.id for answer in pieces])
        frame.counts.extend([len(piece.token_ids) for piece in pieces.values()])
        frame.token_ids.extend([token for piece in pieces.values() for token in piece.token_ids])
        frame.ended.extend([answer.id for answer, piece in pieces.items() if piece.finish_reason])
        frame.spell.extend(
            {each.token_id for piece in pieces.values() if piece.logprobs for each in piece.each_logprob()}
        )
        return frame

    def _hand_back(self, frame: tokenizer_pb2.TokenFrame, reply: tokenizer_pb2.TextFrame) -> None:
        pieces, self._under_way = self._under_way, {}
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
            if answer.deliver(piece):
                self._listener.on_enough(answer)

    def _abandon(self, crashed: bool) -> None:
        lost = [(answer, self.drop(answer)) for answer in list(self.answers.values())]
        self._outgoing, self._under_way = tokenizer_pb2.TokenFrame(), {}
        if not crashed:
            self._drained_session = self._session
        for call in self._calls:
            call.cancel()
        for answer, textless in lost:
            self._listener.on_tokenizer_lost(answer, textless)
