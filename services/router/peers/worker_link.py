"""The stream to one worker: requests go down it, and tokens, credit and news of its cache and adapters come up."""

import asyncio
import itertools
import time
from collections.abc import Callable
from typing import Any, Protocol

import grpc

from ...common.errors import RequestError, unavailable
from ...common.requests.adapters import is_later
from ...common.units import ceil_div
from ...protocol import inference_pb2, worker_pb2, worker_pb2_grpc
from ..records.answer import Answer
from ..records.delta import Delta
from ..records.requirement import ANY_WORKER, requirement
from ..records.suspicion import QUARANTINE_TOKENS
from ..telemetry.model_stats import ModelStats
from .credit import CreditBalance
from .image_sender import ImageSender
from .link import Link, LinkContext
from .sent_constraints import SentConstraints

_SEND_ORDER = itertools.count(1)
_SECONDS_TO_LOAD_AN_ADAPTER = 1800


class WorkerListener(Protocol):
    stats: ModelStats

    def on_tokens(self, answer: Answer, delta: Delta) -> None: ...

    def dispatch(self) -> None: ...

    def on_worker_lost(self, address: str, answers: list[Answer], crashed: bool) -> None: ...

    def on_adapters_changed(self) -> None: ...

    def still_needs(self, leaving: "WorkerLink") -> bool: ...

    def fail(self, answer: Answer, error: RequestError) -> None: ...


# Finds the listener for a worker at an address, or raises LinkBroken to turn it away.
Accept = Callable[[str, worker_pb2.WorkerInfo], WorkerListener]


class WorkerLink(Link):
    """The worker grants a credit of sequences and KV cache blocks, and the router sends requests only within it.

    So the long wait is in the router's queue, and the worker never waits for a round trip.
    """

    kind = "worker"

    def __init__(self, address: str, name: str, context: LinkContext, accept: Accept) -> None:
        super().__init__(address, name, context)
        self.info = worker_pb2.WorkerInfo()
        self.fingerprint, self.block_size, self.max_model_len, self.last_chosen = "", 0, 0, 0
        self._accept = accept
        self._reset()

    @property
    def needs_snapshots(self) -> bool:
        return self.info.needs_snapshots

    @property
    def credit(self) -> int:
        """How many more requests may be sent, at most."""
        return self._credit.requests

    @property
    def waiting(self) -> int:
        return self.load.waiting + len(self._credit.unacknowledged)

    @property
    def requests(self) -> int:
        return self.load.running + self.waiting + len(self._prefetching)

    @property
    def requirements_met(self) -> set[str]:
        return {
            requirement(own, adapter) for own in (ANY_WORKER, self.fingerprint) for adapter in ("", *self.held_adapters)
        }

    async def put_adapter(self, entry: worker_pb2.AdapterEntry) -> worker_pb2.AdapterEntry:
        """Return what the name then stands for on this worker."""
        known, stub = self.adapters, worker_pb2_grpc.WorkerStub(self._channel)
        try:
            reply = await stub.PutAdapter(entry, metadata=self._context.metadata, timeout=_SECONDS_TO_LOAD_AN_ADAPTER)
        except grpc.aio.AioRpcError as error:
            raise unavailable(f"the worker did not answer ({error.code().name})") from None
        if reply.HasField("refusal"):
            raise RequestError.from_proto(reply.refusal)
        done: worker_pb2.AdapterEntry = reply.entry
        # The stream says so too, but perhaps only after the client's next request.
        if known is self.adapters and self.listener and is_later(done, known.get(done.name, worker_pb2.AdapterEntry())):
            known[done.name] = done
            self.held_adapters |= {done.digest} - {""}
            self.listener.on_adapters_changed()
        return done

    def would_preempt_for(self, answer: Answer) -> bool:
        return self._credit.may_preempt(answer.priority)

    def send(self, answer: Answer, lender: "WorkerLink | None" = None) -> None:
        """Start or resume an answer here. All that are sent before the event loop's next turn travel in one batch."""
        self._credit.spend(ceil_div(answer.length, self.block_size))
        self.answers[answer.id], self.last_chosen = answer, next(_SEND_ORDER)
        request = answer.start_in(self._outgoing)
        if lender:
            request.lender.CopyFrom(self._describe_lender(lender))
        answer.suspicion.prompt_steps = 0
        if group := answer.suspicion.group:
            request.quarantine_tokens, request.quarantine_group = QUARANTINE_TOKENS, group
        if answer.max_length > self.max_model_len:
            sampling = request.sampling
            sampling.max_tokens = self.max_model_len - len(request.prompt_ids)
            sampling.min_tokens = min(sampling.min_tokens, sampling.max_tokens)
        self._constraints.attach(answer.prompt, request, self._outgoing, self.info.shares_constraints)
        answer.attempt, answer.fingerprint = answer.attempt + 1, requirement(self.fingerprint, request.adapter)
        if request.adapter:
            self.resident_adapters.add(request.adapter)
        self._cancelled.discard(answer.id)  # A pending cancel would end this attempt. The new one replaces the old.
        self._wake.set()

    def prefetch(self, answer: Answer, lender: "WorkerLink") -> None:
        """Have it fetch the blocks of an answer that another worker is starting, as they are made."""
        work, names = answer.prompt.work, ("prompt_ids", "cache_salt", "image_places")
        own = {"id": answer.id, "generated_ids": answer.generated, "lender": self._describe_lender(lender)}
        self._outgoing.prefetches.add(**{name: getattr(work, name) for name in names}, **own)
        self._prefetching.add(answer.id)
        self._ended_prefetches.discard(answer.id)
        self._wake.set()

    def end_prefetch(self, answer: Answer) -> None:
        if answer.id in self._prefetching:
            self._prefetching.remove(answer.id)
            self._ended_prefetches.add(answer.id)
            self._wake.set()

    def cancel(self, answer: Answer) -> bool:
        """Return whether the answer was on this worker."""
        if self.answers.pop(answer.id, None) is None:
            return False
        self._cancelled.add(answer.id)
        self._wake.set()
        return True

    def _describe_lender(self, lender: "WorkerLink") -> worker_pb2.Lender:
        return worker_pb2.Lender(address=lender.address, name=lender.name, borrower_name=self.name)

    def _on_tick(self) -> None:
        if not (self.leaving and self.listener and self.listener.still_needs(self)):
            super()._on_tick()
        if self._constraints.release_unused(self.answers.values(), self._outgoing):
            self._wake.set()

    def _reset(self) -> None:
        self.listener: WorkerListener | None = None
        self.load = inference_pb2.WorkerLoad()
        self.cached: set[int] = set()  # The keys of the blocks in its prefix cache.
        self.adapters: dict[str, worker_pb2.AdapterEntry] = {}  # By name.
        self.held_adapters: set[str] = set()  # The digests of those that it can run, and of those on its device.
        self.resident_adapters: set[str] = set()
        self._outgoing, self._cancelled = worker_pb2.RequestBatch(), set[int]()
        self._prefetching: set[int] = set()  # The ids of answers that are on their way here from a prefill worker.
        self._ended_prefetches: set[int] = set()  # Since the last batch. A request for the same id ends one by itself.
        self._credit, self._constraints = CreditBalance(), SentConstraints()
        self._images = ImageSender(self._channel, self._context.metadata)

    async def _run_stream(self) -> None:
        call = worker_pb2_grpc.WorkerStub(self._channel).Stream(metadata=self._context.metadata)
        try:
            frame = await self._read(call)
            self.listener = listener = self._accept(self.address, frame.info)
            self.info, self.load = frame.info, frame.load
            self.fingerprint, self.block_size = self.info.model.fingerprint, self.info.block_size
            self.max_model_len = self.info.model.max_model_len
            self.clear_problem()
            self._established()
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._write(call))
                tasks.create_task(self._images.run(self.answers, listener.fail))
                while True:
                    self._read_frame(frame, listener)
                    frame = await self._read(call)
        finally:
            call.cancel()

    async def _write(self, call: Any) -> None:
        while await self._wake.wait():
            self._wake.clear()
            batch, self._outgoing = self._outgoing, worker_pb2.RequestBatch()
            batch.cancelled.extend(self._cancelled | (self._ended_prefetches - self.answers.keys()))
            self._cancelled, self._ended_prefetches = set(), set()
            await call.write(batch)

    def _read_frame(self, frame: worker_pb2.StepFrame, listener: WorkerListener) -> None:
        if frame.ids:
            self._read_tokens(frame, listener)
        self.cached.difference_update(frame.evicted)
        self.cached.update(frame.cached)
        for answer_id in frame.prompt_steps:
            if answer := self.answers.get(answer_id):
                answer.suspicion.prompt_steps = frame.prompt_steps[answer_id]
        if frame.wanted_images:
            self._images.want(frame.wanted_images)
        if frame.HasField("adapters"):
            self.adapters |= {entry.name: entry for entry in frame.adapters.entries}
            self.held_adapters = {*frame.adapters.held}
            listener.on_adapters_changed()
        if frame.HasField("resident_adapters"):
            self.resident_adapters = {*frame.resident_adapters.digests}
        if frame.leaving:
            self._leave()
        if frame.HasField("credit"):
            self._credit.renew(frame.credit)
            listener.stats.count_load(self.load, frame.load)
            self.load = frame.load
            listener.dispatch()

    def _read_tokens(self, frame: worker_pb2.StepFrame, listener: WorkerListener) -> None:
        tokens, details, end = list(frame.token_ids), dict(frame.details), 0
        now, previous_token_times = time.monotonic(), []
        columns = zip(frame.ids, frame.attempts, frame.positions, frame.counts, strict=True)
        for answer_id, attempt, position, count in columns:
            start, end = end, end + count
            answer = self.answers.get(answer_id)
            if not answer or attempt + 1 != answer.attempt or position != len(answer.generated):
                continue  # It was sent before the answer was cancelled or resumed.
            delta = Delta(tokens[start:end])
            if answer_id in details and not self._read_detail(answer, delta, details[answer_id], listener):
                continue
            if position:
                previous_token_times.append(answer.last_token_at)
            answer.last_token_at = now
            answer.generated += delta.token_ids
            listener.on_tokens(answer, delta)
        listener.stats.count_frame(end, now, previous_token_times, frame.steps or 1)

    def _read_detail(
        self, answer: Answer, delta: Delta, detail: worker_pb2.StepDetail, listener: WorkerListener
    ) -> bool:
        """Return whether the frame's entry is a delta. It may be a refusal, or word that a quarantine has begun."""
        if detail.quarantined:
            answer.suspicion.is_quarantined = True
            return False
        if detail.finish_reason or detail.HasField("refusal"):
            del self.answers[answer.id]
        if detail.HasField("refusal"):
            listener.fail(answer, RequestError.from_proto(detail.refusal))
            return False
        if not answer.generated:
            answer.cached_tokens, answer.pooled = detail.cached_tokens, detail.pooled
            answer.prompt_logprobs = detail.prompt_logprobs or answer.prompt_logprobs
            answer.telemetry.first_token(*answer.prompt_usage)
        delta.logprobs, delta.finish_reason = list(detail.logprobs), detail.finish_reason
        return True

    def _give_back_work(self, crashed: bool) -> None:
        lost, listener, self.answers = list(self.answers.values()), self.listener, {}
        self._reset()
        if listener:
            listener.on_worker_lost(self.address, lost, crashed)
