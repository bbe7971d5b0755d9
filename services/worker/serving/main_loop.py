"""The worker's main loop: take in what routers have sent, run one step, and send each router its frame."""

import threading
import time
from collections.abc import Iterable
from typing import NoReturn

from ...common.errors import RequestError
from ...common.lifecycle.heartbeat import thread_heartbeat
from ...common.net.tracing import Tracer
from ...common.requests.block_hashes import block_key
from ...protocol import image_pb2, report_pb2, worker_pb2
from ..adapters.registry import AdapterRegistry
from ..engine.engine import Engine, Output
from ..engine.sequence import Sequence
from ..guidance.grammar import Grammars
from ..guidance.rules import Rules
from ..models.pooling.config import PoolingConfig
from ..transfer.fetcher import Fetcher
from .admission import find_adapter, to_pooled_sequence, to_sequence
from .borrowing import Borrower
from .coalescing import Coalescer
from .credit import grant_credit
from .inbox import Arrival, BatchBegins, Callback, Cancellation, Inbox, NewRequest, StreamClosed
from .preparation import Preparer
from .quarantine import Quarantine
from .streams import Origin, RouterStream, forget, report

_SECONDS_FOR_ARRIVALS = 0.02  # Between two steps. A burst of large requests must not stall the running ones.


class MainLoop:
    """Runs an engine for any number of routers. It belongs to the thread that made it, but for the heartbeats."""

    def __init__(
        self,
        engine: Engine,
        info: worker_pb2.WorkerInfo,
        inbox: Inbox,
        tracer: Tracer,
        pooling: PoolingConfig | None = None,
        adapters: AdapterRegistry | None = None,
        fetcher: Fetcher | None = None,
        block_bytes: int = 0,
        stream_delay: float = 0,
    ) -> None:
        self._pooling, self._adapters = pooling, adapters
        self._engine, self._scheduler, self._info, self.inbox = engine, engine.scheduler, info, inbox
        self._tracer, self._thread = tracer, threading.get_ident()
        self._preparer = Preparer(lambda call: inbox.put(Callback(call)))
        self._borrower = Borrower(fetcher, self._scheduler.cache, lambda call: inbox.put(Callback(call)))
        self._quarantine, self._block_bytes = Quarantine(engine), block_bytes
        self._grammars: Grammars | None = None  # The last that any stream had. Routers mostly share a tokenizer.
        self._streams: list[RouterStream] = []
        self._coalescer = Coalescer(self._scheduler, stream_delay)
        self._is_idle, self._wakings = True, 0

    def run(self) -> NoReturn:
        while True:
            self.turn()

    def turn(self) -> None:
        """One pass. With nothing to run, it first waits for something to arrive."""
        has_news = self._take_arrivals()
        self._schedule_prepared()
        for suspect in self._quarantine.next_group(self._streams):
            self._prepare(suspect)
        outputs = self._engine.step(launch=self._quarantine.allows_a_step)
        for output in outputs:
            report(output)
        for stream in self._streams:
            stream.steps += bool(stream.entries)
        self._prepare_again()
        self._fill_frames()
        self._coalescer.after_step(outputs, self._streams, is_urgent=has_news or self._quarantine.is_in_use)

    def heartbeat(self) -> report_pb2.Heartbeat:
        return thread_heartbeat(None if self._is_idle else self._thread, self._wakings + self._engine.progress)

    def send_empty_frames(self) -> None:
        """To routers, these are the worker's heartbeats."""
        for stream in self._streams.copy():
            if stream.greeted and stream.outbox.empty():
                stream.outbox.put(worker_pb2.StepFrame())

    def _take_arrivals(self) -> bool:
        """Return whether there were any."""
        must_wait = self._quarantine.preparing or not (self._engine.busy or self._quarantine.waiting)
        if not must_wait and self.inbox.empty():
            return False
        self._coalescer.release(self._streams)
        if must_wait:
            self._is_idle = True
            arrival = self.inbox.get()
            self._is_idle, self._wakings = False, self._wakings + 1
            self._take(arrival)
        deadline = time.monotonic() + _SECONDS_FOR_ARRIVALS
        while not self.inbox.empty() and time.monotonic() < deadline:
            self._take(self.inbox.get())
        return True

    def _take(self, arrival: Arrival) -> None:
        match arrival:
            case BatchBegins(stream, batch):
                self._greet(stream)
                self._take_constraints(stream, batch)
                for request in batch.prefetches:
                    self._borrower.prefetch(stream, request)
            case NewRequest(stream, request):
                self._start(stream, request)
            case Cancellation(stream, ids):
                self._cancel(stream, ids)
            case StreamClosed(stream):
                self._cancel(stream, [*stream.sequences, *stream.prefetches])
                self._streams.remove(stream)
            case Callback(call):
                call()
            case image_pb2.Image() if self._engine.encoder:
                self._preparer.put_image(arrival, self._engine.encoder)

    def _greet(self, stream: RouterStream) -> None:
        if stream not in self._streams:
            self._send_cache_events()  # To the others only, since the new router's list already reflects them.
            self._streams.append(stream)
            stream.open_frame().info.CopyFrom(self._info)
            stream.open_frame().cached.extend(map(block_key, self._scheduler.cache.cached_hashes()))
            self._tell_of_adapters()

    def _take_constraints(self, stream: RouterStream, batch: worker_pb2.RequestBatch) -> None:
        if batch.HasField("token_bytes"):
            if not self._grammars or self._grammars.token_bytes != batch.token_bytes:
                self._grammars = Grammars(batch.token_bytes)
            stream.grammars = self._grammars
        for key in batch.released_constraints:
            stream.rules.pop(key, None)
        stream.rules.update((key, Rules(constraints)) for key, constraints in batch.constraints.items())

    def _start(self, stream: RouterStream, request: worker_pb2.WorkRequest) -> None:
        stream.received += 1
        self._cancel(stream, [request.id])  # An earlier attempt.
        position = len(request.generated_ids)
        try:
            sequence = self._to_sequence(stream, request)
        except RequestError as error:
            refusal = worker_pb2.StepDetail(refusal=error.to_proto())
            return stream.send_detail(request.id, request.attempt, position, refusal)
        stream.sequences[request.id] = sequence
        span = self._tracer.child("generate", request.traceparent)
        sequence.key = Origin(stream, request.id, request.attempt, position, span)
        if request.quarantine_tokens > 0:
            self._quarantine.add(sequence, request)
        else:
            self._borrower.begin(sequence, request.lender, self._prepare)

    def _to_sequence(self, stream: RouterStream, request: worker_pb2.WorkRequest) -> Sequence:
        if self._pooling:
            sequence = to_pooled_sequence(request, self._info, self._pooling)
        else:
            has_encoder, whole_image_tokens = bool(self._engine.encoder), self._scheduler.whole_image_tokens
            sequence = to_sequence(request, self._info, has_encoder, stream, whole_image_tokens)
        sequence.adapter = find_adapter(request.adapter, self._adapters.snapshot.by_digest if self._adapters else {})
        return sequence

    def _cancel(self, stream: RouterStream, ids: Iterable[int]) -> None:
        for request_id in ids:
            self._borrower.end_prefetch(stream, request_id)
            if sequence := stream.sequences.get(request_id):
                forget(sequence)
                if not any(place.cancel(sequence) for place in (self._quarantine, self._borrower, self._preparer)):
                    self._scheduler.finish(sequence)

    def _prepare(self, sequence: Sequence) -> None:
        """Compile its grammar and encode its images, beside the steps. Images within its cached prefix are skipped."""
        stream = sequence.key.stream
        # A suspect gets all its images at once, since it would hold up the others while it waited for one.
        may_skip = sequence.images and sequence not in self._quarantine.preparing
        start = self._scheduler.cache.cached_length(sequence) if may_skip else 0
        for digest in self._preparer.begin(sequence, start, stream.grammars):
            if digest not in (wanted := stream.open_frame().wanted_images):
                wanted.append(digest)
        self._schedule_prepared()

    def _prepare_again(self) -> None:
        """A sequence needs a skipped image after all if it was preempted, or if its cached prefix was evicted."""
        while self._scheduler.waiting_for_images:
            self._quarantine.note_preparing(sequence := self._scheduler.waiting_for_images.pop(0))
            self._prepare(sequence)

    def _schedule_prepared(self) -> None:
        for sequence, error in self._preparer.take_done().items():
            if error:
                report(Output(sequence, [], None, "error", error=error))
                sequence.key.stream.flush()
            elif sequence in self._quarantine.preparing:
                self._scheduler.isolate(sequence)
            else:
                self._scheduler.add(sequence)
            self._quarantine.preparing.discard(sequence)

    def _fill_frames(self) -> None:
        for sequence, steps in self._scheduler.prompt_steps().items():
            sequence.key.stream.open_frame().prompt_steps[sequence.key.id] = steps
        self._send_cache_events()
        self._tell_of_adapters()
        unscheduled = [*self._quarantine.waiting, *self._borrower.waiting, *self._preparer.waiting]
        grant_credit(self._engine, unscheduled, self._streams, self._borrower.fetcher, self._block_bytes)

    def _tell_of_adapters(self) -> None:
        if not self._adapters:
            return
        table, resident = self._adapters.snapshot.table, self._scheduler.adapters.slots.resident()
        for stream in self._streams:
            if stream.told_adapters is not table:
                stream.open_frame().adapters.CopyFrom(table)
            if stream.told_resident != resident:
                stream.open_frame().resident_adapters.CopyFrom(worker_pb2.ResidentAdapters(digests=resident))
            stream.told_adapters, stream.told_resident = table, resident

    def _send_cache_events(self) -> None:
        if changes := self._scheduler.cache.take_changes():
            events = worker_pb2.StepFrame(
                cached=[block_key(digest) for digest, is_cached in changes.items() if is_cached],
                evicted=[block_key(digest) for digest, is_cached in changes.items() if not is_cached],
            )
            for stream in self._streams:
                stream.add_cache_events(events)
