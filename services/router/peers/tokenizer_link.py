"""The connection to one tokenizer: a stream that detokenizes answers, and unary calls such as Encode."""

import asyncio
import contextlib
from typing import Any, Protocol

import grpc

from ...common.errors import RequestError, internal
from ...common.requests.limits import SHORT_PROMPT_BYTES
from ...protocol import tokenizer_pb2, tokenizer_pb2_grpc
from ..records.answer import Answer
from ..records.delta import Delta
from ..records.logprobs import add_token_text, each_logprob
from .compatibility import decoding_fingerprint
from .link import CONNECTION_CODES, Link, LinkContext

CRASHES_BEFORE_QUARANTINE = 2

_CONVERSATIONS_WITH_IMAGES_AT_ONCE = 4
_GRAMMARS_AT_ONCE = 8


class TokenizerLost(Exception):
    """A call got no answer, and may be made again."""

    def __init__(self, crash: object | None) -> None:
        """`crash` is the same object for all calls that one crash cut off, or None if this call cannot be its cause."""
        self.crash = crash


class TokenizerListener(Protocol):
    def finish_or_pause(self, answer: Answer) -> None:
        """`Answer.deliver` has returned True."""

    def on_tokenizer_lost(self, answer: Answer, undecoded: Delta | None) -> None: ...

    def fail(self, answer: Answer, error: RequestError) -> None: ...


class TokenizerLink(Link):
    """One frame is in flight at a time. Tokens that arrive meanwhile share the next, so frames grow with the load.

    An answer that was in flight during two crashes in a row is a suspect, and is quarantined: it gets a frame to itself
    while unary calls wait. If the tokenizer dies of that too, the answer fails.
    """

    kind = "tokenizer"

    def __init__(self, address: str, name: str, context: LinkContext, listener: TokenizerListener) -> None:
        super().__init__(address, name, context)
        self.info = tokenizer_pb2.TokenizerInfo()
        self.decoding_fingerprint = ""
        self._listener = listener
        self._stub = tokenizer_pb2_grpc.TokenizerStub(self._channel)
        self._outgoing = tokenizer_pb2.TokenFrame()
        self._last_stops: tokenizer_pb2.OpenAnswer | None = None  # Those of the answer last opened in `_outgoing`.
        self._waiting: dict[Answer, Delta] = {}
        self._in_flight: dict[Answer, Delta] = {}
        self._suspects: dict[Answer, None] = {}  # An ordered set. The tokenizer has not been told of them yet.
        self._no_quarantine = asyncio.Event()
        self._no_quarantine.set()
        self._calls: set[Any] = set()
        self._session = self._drained_session = object()  # Each opening of the stream has its own.
        # Long prompts wait here. In the tokenizer, each would hold one of the threads that short ones need.
        self._long_turn = asyncio.Lock()
        self._grammar_turn = asyncio.Semaphore(_GRAMMARS_AT_ONCE)
        self._image_turn = asyncio.Semaphore(_CONVERSATIONS_WITH_IMAGES_AT_ONCE)

    @property
    def load(self) -> int:
        return len(self.answers) + len(self._calls)

    async def call(self, method: str, request: Any) -> Any:
        async with self._turn_to_encode(request) if method.startswith("Encode") else contextlib.nullcontext():
            await self._no_quarantine.wait()
            if not self.open:
                raise TokenizerLost(None)
            session, call = self._session, getattr(self._stub, method)(request, metadata=self._context.metadata)
            self._calls.add(call)
            try:
                return await call
            except grpc.aio.AioRpcError as error:
                if error.code() not in CONNECTION_CODES:
                    raise internal(f"the tokenizer failed ({error.code().name})") from None
            except asyncio.CancelledError:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
            finally:
                self._calls.discard(call)
            raise TokenizerLost(None if self.leaving or session is self._drained_session else session)

    def push(self, answer: Answer, delta: Delta) -> None:
        """Queue a delta for the next frame. It is delivered to its answer once it has its text."""
        if answer.id not in self.answers:
            self.answers[answer.id] = answer
            if answer.tokenizer_crashes < CRASHES_BEFORE_QUARANTINE:
                has_same_stops = bool(self._outgoing.opened) and answer.prompt.stops is self._last_stops
                answer.open_in(self._outgoing, repeats_stops=has_same_stops and self.info.shares_stops)
                self._last_stops = answer.prompt.stops
            else:
                self._suspects[answer] = None
                self._no_quarantine.clear()
        if (earlier := self._waiting.setdefault(answer, delta)) is not delta:
            earlier.extend(delta)
        self._wake.set()

    def drop(self, answer: Answer) -> Delta | None:
        """Stop decoding an answer, and return the tokens that have not got their text."""
        if self.answers.pop(answer.id, None) is None:
            return None
        self._outgoing.dropped.append(answer.id)
        self._suspects.pop(answer, None)
        self._wake.set()
        earlier, later = self._in_flight.get(answer), self._waiting.pop(answer, None)
        if earlier and later:
            earlier.extend(later)
        return earlier or later

    def _turn_to_encode(
        self, request: tokenizer_pb2.EncodeRequest | tokenizer_pb2.EncodeInputsRequest
    ) -> contextlib.AbstractAsyncContextManager[None]:
        if isinstance(request, tokenizer_pb2.EncodeInputsRequest):
            return self._long_turn if request.ByteSize() > SHORT_PROMPT_BYTES else contextlib.nullcontext()
        if any(part.HasField("image") for message in request.input.messages for part in message.parts):
            return self._image_turn
        if request.ByteSize() > SHORT_PROMPT_BYTES:
            return self._long_turn
        has_grammar = request.HasField("structured_output") or request.input.chat.tools
        return self._grammar_turn if has_grammar else contextlib.nullcontext()

    def _on_tick(self) -> None:
        if not self._calls:
            super()._on_tick()
        self._wake.set()

    async def _run_stream(self) -> None:
        call = self._stub.Stream(metadata=self._context.metadata)
        call.add_done_callback(lambda _: self._wake.set())
        try:
            self.info = (await self._read(call)).info
            self.decoding_fingerprint, self._session = decoding_fingerprint(self.info), object()
            self._established()
            while await self._wake.wait():
                self._wake.clear()
                frame = self._next_frame()
                await call.write(frame)
                reply = await self._read(call)
                self._deliver_reply(frame, reply)
                if reply.leaving:
                    self._leave()
        finally:
            call.cancel()

    def _next_frame(self) -> tokenizer_pb2.TokenFrame:
        if self._suspects:
            del self._suspects[suspect := next(iter(self._suspects))]
            frame, deltas = tokenizer_pb2.TokenFrame(), {suspect: self._waiting.pop(suspect)}
            suspect.open_in(frame)
            self._wake.set()
        else:
            frame, deltas = self._outgoing, self._waiting
            self._outgoing, self._waiting = tokenizer_pb2.TokenFrame(), {}
            self._no_quarantine.set()
        self._in_flight = deltas
        frame.ids.extend([answer.id for answer in deltas])
        frame.counts.extend([len(delta.token_ids) for delta in deltas.values()])
        frame.token_ids.extend([token for delta in deltas.values() for token in delta.token_ids])
        if ended := [answer for answer, delta in deltas.items() if delta.finish_reason]:
            frame.ended.extend([answer.id for answer in ended])
            frame.cut_short.extend([answer.id for answer in ended if deltas[answer].finish_reason == "length"])
        frame.wanted_bytes.extend(
            {each.token_id for delta in deltas.values() if delta.logprobs for each in each_logprob(delta.logprobs)}
        )
        return frame

    def _deliver_reply(self, frame: tokenizer_pb2.TokenFrame, reply: tokenizer_pb2.TextFrame) -> None:
        deltas, self._in_flight = self._in_flight, {}
        token_bytes = dict(zip(frame.wanted_bytes, reply.token_bytes, strict=True))
        stopped, parsed = dict(reply.stopped), dict(reply.parsed)
        for opened in frame.opened:
            if survivor := self.answers.get(opened.id):
                survivor.tokenizer_crashes = 0  # The tokenizer has decoded it and lived.
        for (answer, delta), text in zip(deltas.items(), reply.texts, strict=True):
            if answer.id not in self.answers:
                continue
            delta.text = text
            if delta.finish_reason:
                del self.answers[answer.id]
            if kept := stopped.get(answer.id):  # The worker runs ahead, so it may have sent tokens past a stop string.
                del delta.token_ids[kept:], delta.logprobs[kept:]
                delta.finish_reason, answer.stop_reason = "stop", reply.stop_strings.get(answer.id)
            if delta.finish_reason:
                answer.reasoning_tokens = reply.reasoning_tokens.get(answer.id, 0)
            if answer.id in parsed:
                more = parsed[answer.id]
                delta.reasoning, delta.tool_calls = more.reasoning, list(more.tool_calls)
                if more.ends_with_calls and delta.finish_reason:
                    delta.finish_reason = "tool_calls"
            if delta.logprobs:
                add_token_text(delta.logprobs, token_bytes)
            if answer.deliver(delta):
                self._listener.finish_or_pause(answer)

    def _give_back_work(self, crashed: bool) -> None:
        for answer in self._in_flight:
            answer.tokenizer_crashes += crashed
        lost = [(answer, self.drop(answer)) for answer in list(self.answers.values())]
        self._outgoing, self._in_flight = tokenizer_pb2.TokenFrame(), {}
        self._no_quarantine.set()
        if not crashed:
            self._drained_session = self._session
        for call in self._calls:
            call.cancel()
        for answer, undecoded in lost:
            if answer.tokenizer_crashes > CRASHES_BEFORE_QUARANTINE:
                reason = "tokenizers crashed or hung three times on this answer, the last time while they read it alone"
                self._listener.fail(answer, internal(reason))
            else:
                self._listener.on_tokenizer_lost(answer, undecoded)
