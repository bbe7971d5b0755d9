"""The stream to one worker, and the credit that it has granted."""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

import grpc

from ..common.errors import RequestError, unavailable
from ..common.reporter import Reporter
from ..common.units import ceil_div
from ..protocol import worker_pb2, worker_pb2_grpc
from .answer import Answer, Piece
from .link import Link, LinkBroken


class WorkerListener(Protocol):
    def check_worker(self, address: str, info: worker_pb2.WorkerInfo) -> None:
        """Raise LinkBroken to turn the worker away."""

    def on_tokens(self, answer: Answer, piece: Piece) -> None: ...

    def on_failure(self, answer: Answer, error: RequestError) -> None: ...

    def on_credit(self) -> None: ...


class WorkerLink(Link):
    kind = "worker"
    _sent: int
    _sequences: int  # What is left of the credit.
    _blocks: int

    def __init__(
        self, address: str, reporter: Reporter, on_change: Callable[[], None], listener: WorkerListener
    ) -> None:
        super().__init__(address, reporter, on_change)
        self.info = worker_pb2.WorkerInfo()
        self.answers: dict[int, Answer] = {}
        self._listener = listener
        self._reset()

    @property
    def credit(self) -> int:
        """How many more requests may be sent, at most."""
        return max(0, self._sequences) if self._blocks > 0 else 0

    def send(self, answer: Answer) -> None:
        """All that are sent before the event loop's next turn travel in one batch."""
        cost = ceil_div(len(answer.work.prompt_ids) + len(answer.generated), self.info.block_size)
        self._unseen.append(cost)
        self._sent, self._sequences, self._blocks = self._sent + 1, self._sequences - 1, self._blocks - cost
        self.answers[answer.id] = answer
        self._outgoing.requests.append(answer.work)
        self._wake.set()

    def cancel(self, answer: Answer) -> None:
        if self.answers.pop(answer.id, None):
            self._outgoing.cancelled.append(answer.id)
            self._wake.set()

    def _reset(self) -> None:
        self._outgoing = worker_pb2.RequestBatch()
        self._sent = self._sequences = self._blocks = 0
        self._unseen: deque[int] = deque()  # The blocks of each request that the last credit did not know of.

    async def _converse(self) -> None:
        call = worker_pb2_grpc.WorkerStub(self._channel).Stream()
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._write(call))
                while (frame := await call.read()) is not grpc.aio.EOF:
                    self._take(frame)
                raise LinkBroken("it closed the stream")
        finally:
            call.cancel()

    async def _write(self, call: Any) -> None:
        while await self._wake.wait():
            self._wake.clear()
            batch, self._outgoing = self._outgoing, worker_pb2.RequestBatch()
            await call.write(batch)

    def _take(self, frame: worker_pb2.StepFrame) -> None:
        if not self.connected:
            self._listener.check_worker(self.address, frame.info)
            self.info = frame.info
            self._established()
        tokens, details, end = list(frame.token_ids), dict(frame.details), 0
        columns = zip(frame.ids, frame.attempts, frame.positions, frame.counts, strict=True)
        for answer_id, attempt, position, count in columns:
            start, end = end, end + count
            answer = self.answers.get(answer_id)
            if answer and attempt == answer.work.attempt and position == len(answer.generated):
                self._take_tokens(answer, Piece(tokens[start:end]), details.get(answer_id))
        if frame.HasField("credit"):
            credit = frame.credit
            while len(self._unseen) > self._sent - credit.received:
                self._unseen.popleft()
            self._sequences, self._blocks = credit.sequences - len(self._unseen), credit.blocks - sum(self._unseen)
            self._listener.on_credit()

    def _take_tokens(self, answer: Answer, piece: Piece, detail: worker_pb2.StepDetail | None) -> None:
        if detail is not None:
            if detail.finish_reason or detail.HasField("refusal"):
                del self.answers[answer.id]
            if detail.HasField("refusal"):
                return self._listener.on_failure(answer, RequestError.from_proto(detail.refusal))
            if not answer.generated:
                answer.cached_tokens = detail.cached_tokens
            piece.logprobs, piece.finish_reason = list(detail.logprobs), detail.finish_reason
        answer.generated += piece.token_ids
        self._listener.on_tokens(answer, piece)

    def _abandon(self) -> None:
        lost, self.answers = self.answers, {}
        self._reset()
        for answer in lost.values():
            self._listener.on_failure(answer, unavailable("the worker that was serving this request was lost"))
