"""The stream to one tokenizer, and the calls beside it."""

import asyncio
import contextlib
from typing import Any, Protocol

import grpc

from ..common.errors import Failure, RequestError
from ..common.requests.limits import SHORT_PROMPT_BYTES
from ..protocol import tokenizer_pb2, tokenizer_pb2_grpc
from .agreement import text_rules
from .answer import Answer, Piece
from .link import CONNECTION_CODES, Link, LinkContext
from .logprobs import each_logprob, spell

CRASHES_BEFORE_TRIAL = 2

_CONVERSATIONS_WITH_IMAGES_AT_ONCE = 4
_GRAMMARS_AT_ONCE = 8


class TokenizerLost(Exception):
    """A call got no answer, and may be made again."""

    def __init__(self, crash: object | None) -> None:
        """`crash` is the same for all calls that one death cut off. It is None if this call cannot have caused it."""
        self.crash = crash


class TextListener(Protocol):
    def on_enough(self, answer: Answer) -> None:
        """`Answer.deliver` has returned True."""

    def on_tokenizer_lost(self, answer: Answer, textless: Piece | None) -> None: ...

    def fail(self, answer: Answer, error: RequestError) -> None: ...


class TokenizerLink(Link):
    """One frame is under way at a time. Tokens that arrive meanwhile share the next, so frames grow with the load.

    An answer that was in the frame under way at two crashes in a row is a suspect. It gets a frame of its own, while
    calls wait, and fails if the tokenizer dies of that.
    """

    kind = "tokenizer"

    def __init__(self, address: str, name: str, context: LinkContext, listener: TextListener) -> None:
        super().__init__(address, name, context)
        self.info = tokenizer_pb2.TokenizerInfo()
        self.text_rules = ""
        self._listener = listener
        self._stub = tokenizer_pb2_grpc.TokenizerStub(self._channel)
        self._outgoing = tokenizer_pb2.TokenFrame()
        self._last_stops: tokenizer_pb2.OpenAnswer | None = None  # Those of the last answer that it opens.
        self._waiting: dict[Answer, Piece] = {}
        self._under_way: dict[Answer, Piece] = {}
        self._suspects: dict[Answer, None] = {}  # In order. They are not opened yet.
        self._no_trial = asyncio.Event()
        self._no_trial.set()
        self._calls: set[Any] = set()
        self._session = self._drained_session = object()
        # Long prompts wait here. In the tokenizer, each would hold one of the threads that short ones need.
        self._long_turn = asyncio.Lock()
        self._grammar_turn = asyncio.Semaphore(_GRAMMARS_AT_ONCE)
        self._image_turn = asyncio.Semaphore(_CONVERSATIONS_WITH_IMAGES_AT_ONCE)

    @property
    def load(self) -> int:
        return len(self.answers) + len(self._calls)

    async def call(self, method: str, request: Any) -> Any:
        async with self._turn_to_encode(request) if method == "Encode" else contextlib.nullcontext():
            await self._no_trial.wait()
            if not self.open:
                raise TokenizerLost(None)
            session, call = self._session, getattr(self._stub, method)(request, metadata=self._context.metadata)
            self._calls.add(call)
            try:
                return await call
            except grpc.aio.AioRpcError as error:
                if error.code() not in CONNECTION_CODES:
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
            if answer.text_crashes < CRASHES_BEFORE_TRIAL:
                follows = self._outgoing.opened and answer.prompt.stops is self._last_stops
                answer.open_in(self._outgoing, bool(follows) and self.info.shares_stops)
                self._last_stops = answer.prompt.stops
            else:
                self._suspects[answer] = None
                self._no_trial.clear()
        if (earlier := self._waiting.setdefault(answer, piece)) is not piece:
            earlier.extend(piece)
        self._wake.set()

    def drop(self, answer: Answer) -> Piece | None:
        """Return the tokens that have not got their text."""
        if self.answers.pop(answer.id, None) is None:
            return None
        self._outgoing.dropped.append(answer.id)
        self._suspects.pop(answer, None)
        self._wake.set()
        earlier, later = self._under_way.get(answer), self._waiting.pop(answer, None)
        if earlier and later:
            earlier.extend(later)
        return earlier or later

    def _turn_to_encode(self, request: tokenizer_pb2.EncodeRequest) -> contextlib.AbstractAsyncContextManager[None]:
        if any(part.HasField("image") for message in request.input.messages for part in message.parts):
            return self._image_turn
        if request.ByteSize() > SHORT_PROMPT_BYTES:
            return self._long_turn
        has_grammar = request.HasField("structured_output") or request.input.chat.tools
        return self._grammar_turn if has_grammar else contextlib.nullcontext()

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
        if self._suspects:
            del self._suspects[suspect := next(iter(self._suspects))]
            frame, pieces = tokenizer_pb2.TokenFrame(), {suspect: self._waiting.pop(suspect)}
            suspect.open_in(frame)
            self._wake.set()
        else:
            frame, pieces = self._outgoing, self._waiting
            self._outgoing, self._waiting = tokenizer_pb2.TokenFrame(), {}
            self._no_trial.set()
        self._under_way = pieces
        frame.ids.extend([answer.id for answer in pieces])
        frame.counts.extend([len(piece.token_ids) for piece in pieces.values()])
        frame.token_ids.extend([token for piece in pieces.values() for token in piece.token_ids])
        if ended := [answer for answer, piece in pieces.items() if piece.finish_reason]:
            frame.ended.extend([answer.id for answer in ended])
            frame.cut_short.extend([answer.id for answer in ended if pieces[answer].finish_reason == "length"])
        frame.spell.extend(
            {each.token_id for piece in pieces.values() if piece.logprobs for each in each_logprob(piece.logprobs)}
        )
        return frame

    def _hand_back(self, frame: tokenizer_pb2.TokenFrame, reply: tokenizer_pb2.TextFrame) -> None:
        pieces, self._under_way = self._under_way, {}
        token_bytes = dict(zip(frame.spell, reply.token_bytes, strict=True))
        stopped, parsed = dict(reply.stopped), dict(reply.parsed)
        for opened in frame.opened:
            if survivor := self.answers.get(opened.id):
                survivor.text_crashes = 0
        for (answer, piece), text in zip(pieces.items(), reply.texts, strict=True):
            if answer.id not in self.answers:
                continue
            piece.text = text
            if piece.finish_reason:
                del self.answers[answer.id]
            if taken := stopped.get(answer.id):
                del piece.token_ids[taken:], piece.logprobs[taken:]
                piece.finish_reason, answer.stop_reason = "stop", reply.stop_strings.get(answer.id)
            if piece.finish_reason:
                answer.reasoning_tokens = reply.reasoning_tokens.get(answer.id, 0)
            if answer.id in parsed:
                more = parsed[answer.id]
                piece.reasoning, piece.tool_calls = more.reasoning, list(more.tool_calls)
                if more.ends_with_calls and piece.finish_reason:
                    piece.finish_reason = "tool_calls"
            if piece.logprobs:
                spell(piece.logprobs, token_bytes)
            if answer.deliver(piece):
                self._listener.on_enough(answer)

    def _abandon(self, crashed: bool) -> None:
        for answer in self._under_way:
            answer.text_crashes += crashed
        lost = [(answer, self.drop(answer)) for answer in list(self.answers.values())]
        self._outgoing, self._under_way = tokenizer_pb2.TokenFrame(), {}
        self._no_trial.set()
        if not crashed:
            self._drained_session = self._session
        for call in self._calls:
            call.cancel()
        for answer, textless in lost:
            if answer.text_crashes > CRASHES_BEFORE_TRIAL:
                reason = "tokenizers crashed or hung three times on this answer, the last time while they read it alone"
                self._listener.fail(answer, RequestError("", reason, Failure.INTERNAL))
            else:
                self._listener.on_tokenizer_lost(answer, textless)
