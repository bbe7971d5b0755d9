"""The routers' streams, as the step loop sees them: requests in; frames, credit and cache events out."""

import functools
import queue
import time
from collections.abc import Callable, Iterable

from ...common.errors import RequestError
from ...common.lifecycle.heartbeat import thread_heartbeat
from ...common.net.tracing import Tracer
from ...common.requests.block_hashes import block_key
from ...common.units import ceil_div
from ...protocol import image_pb2, report_pb2, worker_pb2
from ..cache.spec import BLOCK_SIZE
from ..engine.engine import Engine, Output
from ..engine.scheduler import Scheduler
from ..engine.sequence import Sequence
from ..guidance.grammar import Grammars
from ..guidance.rules import Rules
from .admission import to_sequence
from .frames import Origin, RouterStream, forget, report
from .preparation import Preparer
from .quarantine import Trials

_SECONDS_FOR_ARRIVALS = 0.02  # Between two steps. A burst of large requests must not stall the running ones.

Arrival = Callable[[Engine, worker_pb2.WorkerInfo], None]


class StreamHub:
    """Runs an engine for any number of routers. Only `turn` is for the step loop's thread."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._inbox: queue.SimpleQueue[Arrival] = queue.SimpleQueue()
        self._preparer = Preparer(lambda work: self._inbox.put(lambda engine, info: work()))
        self._grammars: Grammars | None = None  # The last that any stream had. Routers mostly share a tokenizer.
        self._streams: list[RouterStream] = []
        self._trials = Trials()
        self._idle, self._turns = True, 0

    def post(self, stream: RouterStream, batch: worker_pb2.RequestBatch | None) -> None:
        """A stream's first batch, which may be empty, opens it. None closes it."""
        if batch is None:
            return self._inbox.put(functools.partial(self._close, stream))
        self._inbox.put(functools.partial(self._take_shared, stream, batch))
        for request in batch.requests:
            self._inbox.put(functools.partial(self._start, stream, request))
        if batch.cancelled:
            self._inbox.put(functools.partial(self._cancel_all, stream, batch.cancelled))

    def post_image(self, image: image_pb2.Image) -> None:
        def arrive(engine: Engine, info: worker_pb2.WorkerInfo) -> None:
            if engine.encoder:
                self._preparer.put_image(image, engine.encoder)

        self._inbox.put(arrive)

    def heartbeat(self, step_loop: int, engine: Engine) -> report_pb2.Heartbeat:
        return thread_heartbeat(None if self._idle else step_loop, self._turns + engine.progress)

    def beat(self) -> None:
        for stream in self._streams.copy():
            if stream.greeted and stream.outbox.empty():
                stream.outbox.put(worker_pb2.StepFrame())

    def turn(self, engine: Engine, info: worker_pb2.WorkerInfo) -> None:
        """Take in what has arrived, or wait for something if there is no work. Then run a step, and send its frames."""
        scheduler, trials = engine.scheduler, self._trials
        if trials.preparing or not (engine.busy or trials.waiting):
            self._idle = True
            arrival = self._inbox.get()
            self._idle, self._turns = False, self._turns + 1
            arrival(engine, info)
        if not self._inbox.empty():
            self._take_arrivals(engine, info)
        self._take_prepared(scheduler)
        for suspect in trials.next_group(engine, self._streams):
            self._prepare(scheduler, suspect)
        for output in engine.step(launch=trials.may_launch(scheduler)):
            report(output)
        while scheduler.lacking:
            trials.note_preparing(sequence := scheduler.lacking.pop(0), scheduler)
            self._prepare(scheduler, sequence)
        for sequence, steps in scheduler.prompt_steps().items():
            sequence.key.stream.open_frame().prompt_steps[sequence.key.id] = steps
        self._tell_cache_events(scheduler)
        self._grant_credit(engine)
        for stream in self._streams:
            stream.flush()

    def _take_arrivals(self, engine: Engine, info: worker_pb2.WorkerInfo) -> None:
        deadline = time.monotonic() + _SECONDS_FOR_ARRIVALS
        while not self._inbox.empty() and time.monotonic() < deadline:
            self._inbox.get()(engine, info)

    def _take_shared(
        self, stream: RouterStream, batch: worker_pb2.RequestBatch, engine: Engine, info: worker_pb2.WorkerInfo
    ) -> None:
        if stream not in self._streams:
            self._tell_cache_events(engine.scheduler)  # The newcomer's list already has them.
            self._streams.append(stream)
            stream.open_frame().info.CopyFrom(info)
            stream.open_frame().cached.extend(map(block_key, engine.scheduler.cache.cached_hashes()))
        if batch.HasField("token_bytes"):
            if not self._grammars or self._grammars.token_bytes != batch.token_bytes:
                self._grammars = Grammars(batch.token_bytes)
            stream.grammars = self._grammars
        for key in batch.released_constraints:
            stream.rules.pop(key, None)
        stream.rules.update((key, Rules(constraints)) for key, constraints in batch.constraints.items())

    def _start(
        self, stream: RouterStream, request: worker_pb2.WorkRequest, engine: Engine, info: worker_pb2.WorkerInfo
    ) -> None:
        stream.received += 1
        self._cancel(engine.scheduler, stream.sequences.get(request.id))  # An earlier attempt.
        position = len(request.generated_ids)
        try:
            sequence = to_sequence(request, info, bool(engine.encoder), stream)
        except RequestError as error:
            refusal = worker_pb2.StepDetail(refusal=error.to_proto())
            return stream.send_detail(request.id, request.attempt, position, refusal)
        stream.sequences[request.id] = sequence
        span = self._tracer.child("generate", request.traceparent)
        sequence.key = Origin(stream, request.id, request.attempt, position, span)
        if request.quarantine_tokens > 0:
            self._trials.add(sequence, request)
        else:
            self._prepare(engine.scheduler, sequence)

    def _cancel_all(self, stream: RouterStream, ids: Iterable[int], engine: Engine, _: worker_pb2.WorkerInfo) -> None:
        for request_id in ids:
            self._cancel(engine.scheduler, stream.sequences.get(request_id))

    def _close(self, stream: RouterStream, engine: Engine, info: worker_pb2.WorkerInfo) -> None:
        self._cancel_all(stream, list(stream.sequences), engine, info)
        self._streams.remove(stream)

    def _prepare(self, scheduler: Scheduler, sequence: Sequence) -> None:
        """A suspect gets all its images at once, since it holds up the others while it waits for one."""
        stream = sequence.key.stream
        start = (
            scheduler.cache.cached_length(sequence) if sequence.images and sequence not in self._trials.preparing else 0
        )
        for digest in self._preparer.begin(sequence, start, stream.grammars):
            if digest not in (wanted := stream.open_frame().wanted_images):
                wanted.append(digest)
        self._take_prepared(scheduler)

    def _take_prepared(self, scheduler: Scheduler) -> None:
        for sequence, error in self._preparer.take_done().items():
            if error:
                report(Output(sequence, [], None, "error", error=error))
                sequence.key.stream.flush()
            else:
                (scheduler.isolate if sequence in self._trials.preparing else scheduler.add)(sequence)
            self._trials.preparing.discard(sequence)

    def _cancel(self, scheduler: Scheduler, sequence: Sequence | None) -> None:
        if sequence:
            forget(sequence)
            self._trials.preparing.discard(sequence)
            if self._trials.waiting.pop(sequence, None) is None and not self._preparer.cancel(sequence):
                scheduler.finish(sequence)

    def _tell_cache_events(self, scheduler: Scheduler) -> None:
        if changes := scheduler.cache.take_changes():
            events = worker_pb2.StepFrame(
                cached=[block_key(digest) for digest, is_cached in changes.items() if is_cached],
                evicted=[block_key(digest) for digest, is_cached in changes.items() if not is_cached],
            )
            for stream in self._streams:
                if stream.frame and (stream.frame.cached or stream.frame.evicted):
                    stream.flush()  # One frame's events have no order.
                stream.open_frame().MergeFrom(events)

    def _grant_credit(self, engine: Engine) -> None:
        """Share out what is spare now, plus a short waiting line. What one router leaves unused goes to the others."""
        scheduler, drafted = engine.scheduler, engine.speculator.counts if engine.speculator else (0, 0, 0)
        pool, shares, line = scheduler.cache.pool, max(1, len(self._streams)), ceil_div(scheduler.max_sequences, 4)
        unstarted = (*scheduler.waiting, *self._trials.waiting, *self._preparer.waiting)
        running, waiting = len(scheduler.running), len(unstarted)
        promised = sum(ceil_div(len(each.tokens), BLOCK_SIZE) for each in unstarted)
        sequences = ceil_div(max(scheduler.max_sequences + line - running - waiting, 0), shares)
        blocks = ceil_div(max(pool.available + ceil_div(pool.size, 8) - promised, 0), shares)
        # Urgent requests may push out all that run, but not grow the line without end.
        lasts = [held[-1] for held in (scheduler.running, scheduler.waiting) if held]
        priorities = [last.priority for last in lasts if last not in scheduler.isolated]
        yields_below = max(priorities, default=None) if waiting < scheduler.max_sequences + line else None
        used, preemptions = pool.size - pool.available, scheduler.preemptions
        for stream in self._streams:
            news = (sequences, blocks, yields_below, stream.received, running, waiting, used, preemptions, drafted)
            if news != stream.told:
                stream.told, credit, load = news, stream.open_frame().credit, stream.open_frame().load
                credit.sequences, credit.blocks, credit.received = sequences, blocks, stream.received
                if yields_below is not None:
                    credit.yields_below = yields_below
                load.running, load.waiting, load.preemptions = running, waiting, preemptions
                load.used_blocks, load.total_blocks = used, pool.size
                load.drafts, load.draft_tokens, load.accepted_tokens = drafted
