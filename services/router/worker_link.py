"""The stream to one worker, the credit that it has granted, and what it has cached."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import grpc

from ..common.errors import Failure, RequestError
from ..common.requests.constraints import needs_token_bytes
from ..common.units import ceil_div
from ..protocol import grammar_pb2, inference_pb2, worker_pb2, worker_pb2_grpc
from .answer import Answer, Piece, SharedConstraints
from .link import CONNECTION_CODES, Link, LinkContext
from .meters import Meters
from .suspects import TRIAL_TOKENS

_SENDINGS = itertools.count(1)


class WorkerListener(Protocol):
    meters: Meters

    def on_tokens(self, answer: Answer, piece: Piece) -> None: ...

    def on_credit(self) -> None: ...

    def on_worker_lost(self, address: str, answers: list[Answer], crashed: bool) -> None: ...

    def needs(self, leaving: "WorkerLink") -> bool: ...

    def fail(self, answer: Answer, error: RequestError) -> None: ...


# Finds the listener for a worker at an address, or raises LinkBroken to turn it away.
Admit = Callable[[str, worker_pb2.WorkerInfo], WorkerListener]


class WorkerLink(Link):
    kind = "worker"
    _sent: int
    _sequences: int  # What is left of the credit.
    _blocks: int
    _token_bytes: grammar_pb2.TokenBytes | None  # Those that this stream has had.

    def __init__(self, address: str, name: str, context: LinkContext, admit: Admit) -> None:
        super().__init__(address, name, context)
        self.info = worker_pb2.WorkerInfo()
        self.fingerprint, self.block_size, self.context, self.last_chosen = "", 0, 0, 0
        self._admit = admit
        self._put_image: Any = self._channel.unary_unary("/tokenyard.v1.Worker/PutImage")  # It takes serialized ones.
        self._reset()

    @property
    def credit(self) -> int:
        """How many more requests may be sent, at most."""
        return max(0, self._sequences) if self._blocks > 0 else 0

    @property
    def waiting(self) -> int:
        return self.load.waiting + len(self._unseen)

    @property
    def requests(self) -> int:
        return self.load.running + self.waiting

    def yields_to(self, answer: Answer) -> bool:
        """Whether it may be sent without credit, being more urgent than one that the worker holds."""
        return self._yields_below is not None and answer.rank[0] < self._yields_below and not self._unseen

    def send(self, answer: Answer) -> None:
        """All that are sent before the event loop's next turn travel in one batch."""
        cost = ceil_div(answer.length, self.block_size)
        self._unseen.append(cost)
        self._sent, self._sequences, self._blocks = self._sent + 1, self._sequences - 1, self._blocks - cost
        self.answers[answer.id], self.last_chosen = answer, next(_SENDINGS)
        request = answer.start_in(self._outgoing)
        answer.suspicion.prompt_steps = 0
        if group := answer.suspicion.group:
            request.quarantine_tokens, request.quarantine_group = TRIAL_TOKENS, group
        if answer.max_length > self.context:
            sampling = request.sampling
            sampling.max_tokens = self.context - len(request.prompt_ids)
            sampling.min_tokens = min(sampling.min_tokens, sampling.max_tokens)
        if shared := answer.prompt.constraints:
            self._constrain(request, shared, answer.prompt.vocabulary)
        answer.attempt, answer.fingerprint = answer.attempt + 1, self.fingerprint
        self._cancelled.discard(answer.id)  # That would end this attempt, which ends the earlier one by itself.
        self._wake.set()

    def cancel(self, answer: Answer) -> bool:
        """Return whether it was here."""
        if self.answers.pop(answer.id, None) is None:
            return False
        self._cancelled.add(answer.id)
        self._wake.set()
        return True

    def _constrain(
        self, request: worker_pb2.WorkRequest, shared: SharedConstraints, token_bytes: grammar_pb2.TokenBytes | None
    ) -> None:
        if not self.info.shares_constraints:
            request.constraints.CopyFrom(shared.message)
            request.sampling.allowed_token_ids.extend(shared.message.allowed_token_ids)
        else:
            request.constraints_id = shared.id
            if shared.id not in self._shared:
                self._shared.add(shared.id)
                self._outgoing.constraints[shared.id].CopyFrom(shared.message)
        if token_bytes and token_bytes is not self._token_bytes and needs_token_bytes(shared.message):
            self._outgoing.token_bytes.CopyFrom(token_bytes)
            self._token_bytes = token_bytes

    def _beat(self) -> None:
        if not (self.leaving and self.listener and self.listener.needs(self)):
            super()._beat()
        if self._shared:
            self._release_constraints()

    def _release_constraints(self) -> None:
        in_use = {shared.id for answer in self.answers.values() if (shared := answer.prompt.constraints)}
        for unused in self._shared - in_use:
            self._shared.remove(unused)
            self._outgoing.constraints.pop(unused, None)
            self._outgoing.released_constraints.append(unused)
            self._wake.set()

    def _reset(self) -> None:
        self.listener: WorkerListener | None = None
        self.load = inference_pb2.WorkerLoad()
        self.cached: set[int] = set()
        self._outgoing, self._cancelled = worker_pb2.RequestBatch(), set[int]()
        self._token_bytes = None
        self._shared: set[int] = set()  # The ids of the constraints that the worker holds.
        self._wanted: dict[bytes, None] = {}  # The hashes of the images to send, in order.
        self._wants = asyncio.Event()
        self._sent = self._sequences = self._blocks = 0
        self._yields_below: int | None = None
        self._unseen: deque[int] = deque()  # The blocks of each request that the last credit did not know of.

    async def _converse(self) -> None:
        call = worker_pb2_grpc.WorkerStub(self._channel).Stream(metadata=self._context.metadata)
        try:
            frame = await self._read(call)
            self.listener = listener = self._admit(self.address, frame.info)
            self.info, self.load = frame.info, frame.load
            self.fingerprint, self.block_size = self.info.model.fingerprint, self.info.block_size
            self.context = self.info.model.max_model_len
            self.absolve()
            self._established()
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._write(call))
                tasks.create_task(self._send_images(listener))
                while True:
                    self._take(frame, listener)
                    frame = await self._read(call)
        finally:
            call.cancel()

    async def _write(self, call: Any) -> None:
        while await self._wake.wait():
            self._wake.clear()
            batch, self._outgoing = self._outgoing, worker_pb2.RequestBatch()
            batch.cancelled.extend(self._cancelled)
            self._cancelled.clear()
            await call.write(batch)

    async def _send_images(self, listener: WorkerListener) -> None:
        """One at a time, since gRPC copies each. Nobody may need one any more, by the time that its turn comes."""
        while await self._wants.wait():
            self._wants.clear()
            while self._wanted:
                del self._wanted[name := next(iter(self._wanted))]
                if not (needy := [answer for answer in self.answers.values() if name in answer.prompt.images]):
                    continue
                try:
                    await self._put_image(needy[0].prompt.images[name], metadata=self._context.metadata)
                except grpc.aio.AioRpcError as error:
                    if error.code() in CONNECTION_CODES:
                        raise
                    reason = f"the worker did not take an image ({error.code().name})"
                    for answer in needy:
                        listener.fail(answer, RequestError("", reason, Failure.INTERNAL))

    def _take(self, frame: worker_pb2.StepFrame, listener: WorkerListener) -> None:
        if frame.ids:
            self._take_tokens(frame, listener)
        self.cached.difference_update(frame.evicted)
        self.cached.update(frame.cached)
        for answer_id in frame.prompt_steps:
            if answer := self.answers.get(answer_id):
                answer.suspicion.prompt_steps = frame.prompt_steps[answer_id]
        if frame.wanted_images:
            self._wanted |= dict.fromkeys(frame.wanted_images)
            self._wants.set()
        if frame.leaving:
            self._leave()
        if frame.HasField("credit"):
            credit, load = frame.credit, frame.load
            while len(self._unseen) > self._sent - credit.received:
                self._unseen.popleft()
            self._sequences, self._blocks = credit.sequences - len(self._unseen), credit.blocks - sum(self._unseen)
            self._yields_below = credit.yields_below if credit.HasField("yields_below") else None
            listener.meters.count_load(self.load, load)
            self.load = load
            listener.on_credit()

    def _take_tokens(self, frame: worker_pb2.StepFrame, listener: WorkerListener) -> None:
        tokens, details, end = list(frame.token_ids), dict(frame.details), 0
        now, heard_before = time.monotonic(), []
        columns = zip(frame.ids, frame.attempts, frame.positions, frame.counts, strict=True)
        for answer_id, attempt, position, count in columns:
            start, end = end, end + count
            answer = self.answers.get(answer_id)
            if not answer or attempt + 1 != answer.attempt or position != len(answer.generated):
                continue
            piece = Piece(tokens[start:end])
            if answer_id in details and not self._take_detail(answer, piece, details[answer_id], listener):
                continue
            if position:
                heard_before.append(answer.heard_at)
            answer.heard_at = now
            answer.generated += piece.token_ids
            listener.on_tokens(answer, piece)
        listener.meters.count_frame(end, now, heard_before)

    def _take_detail(
        self, answer: Answer, piece: Piece, detail: worker_pb2.StepDetail, listener: WorkerListener
    ) -> bool:
        """Return whether the entry is a piece of the answer."""
        if detail.quarantined:
            answer.suspicion.is_quarantined = True
            return False
        if detail.finish_reason or detail.HasField("refusal"):
            del self.answers[answer.id]
        if detail.HasField("refusal"):
            listener.fail(answer, RequestError.from_proto(detail.refusal))
            return False
        if not answer.generated:
            answer.cached_tokens = detail.cached_tokens
            answer.prompt_logprobs = detail.prompt_logprobs or answer.prompt_logprobs
            answer.observation.first_token(*answer.prompt_usage)
        piece.logprobs, piece.finish_reason = list(detail.logprobs), detail.finish_reason
        return True

    def _abandon(self, crashed: bool) -> None:
        lost, listener, self.answers = list(self.answers.values()), self.listener, {}
        self._reset()
        if listener:
            listener.on_worker_lost(self.address, lost, crashed)
