"""The routers' streams, as the step loop sees them: requests in; frames, credit and cache events out."""

import functools
import queue
import threading
from collections.abc import Callable

from ..common.block_hashes import block_key
from ..common.errors import RequestError
from ..common.tracing import Tracer
from ..common.units import ceil_div
from ..common.watchdog import Mark
from ..protocol import image_pb2, worker_pb2
from .engine.block_pool import BLOCK_SIZE
from .engine.engine import Engine, Output
from .engine.scheduler import Scheduler
from .engine.sequence import Sequence
from .frames import Origin, RouterStream, forget, report
from .guidance.grammar import Grammars
from .intake import to_sequence
from .preparation import Preparer

_SECONDS_TO_ANNOUNCE = 1

Arrival = Callable[[Engine, worker_pb2.WorkerInfo], None]


class StreamHub:
    """Runs an engine for any number of routers. Only `turn` is for the step loop's thread."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._inbox: queue.SimpleQueue[Arrival] = queue.SimpleQueue()
        self._preparer = Preparer(lambda work: self._inbox.put(lambda engine, info: work()))
        self._grammars: Grammars | None = None  # The last that any stream had. Routers mostly share a tokenizer.
        self._streams: list[RouterStream] = []
        self._suspects: dict[Sequence, int] = {}  # Awaiting their trials, with the length at which each has passed.
        self._accused: Sequence | None = None  # Its trial has begun, with its grammar and its images.
        self._trial_ends_at = 0
        self._trial_stream: RouterStream | None = None  # It may not have been sent the end of its trial yet.
        self._idle, self._turns = True, 0

    def post(self, stream: RouterStream, batch: worker_pb2.RequestBatch | None) -> None:
        """A stream's first batch, which may be empty, opens it. None closes it."""
        self._inbox.put(functools.partial(self._receive, stream, batch))

    def post_image(self, image: image_pb2.Image) -> None:
        def arrive(engine: Engine, info: worker_pb2.WorkerInfo) -> None:
            if engine.encoder:
                self._preparer.put_image(image, engine.encoder)

        self._inbox.put(arrive)

    def mark(self, step_loop: int, engine: Engine) -> Mark:
        return None if self._idle else (step_loop, (self._turns, engine.progress))

    def beat(self) -> None:
        for stream in self._streams.copy():
            if stream.greeted and stream.outbox.empty():
                stream.outbox.put(worker_pb2.StepFrame())

    def turn(self, engine: Engine, info: worker_pb2.WorkerInfo) -> None:
        """Take in what has arrived, or wait for something if there is no work. Then run a step, and send its frames."""
        scheduler = engine.scheduler
        if self._accused or not (engine.busy or self._suspects):
            self._idle = True
            arrival = self._inbox.get()
            self._idle, self._turns = False, self._turns + 1
            arrival(engine, info)
        for _ in range(self._inbox.qsize()):
            self._inbox.get()(engine, info)
        self._take_prepared(scheduler)
        self._hold_trials(engine)
        for output in engine.step(launch=bool(scheduler.isolated or not (self._suspects or self._accused))):
            report(output)
        while scheduler.lacking:
            self._prepare(scheduler, scheduler.lacking.pop(0))
        self._tell_cache_events(scheduler)
        self._grant_credit(engine)
        for stream in self._streams:
            stream.flush()

    def _receive(
        self, stream: RouterStream, batch: worker_pb2.RequestBatch | None, engine: Engine, info: worker_pb2.WorkerInfo
    ) -> None:
        scheduler = engine.scheduler
        if stream not in self._streams:
            self._tell_cache_events(scheduler)  # The newcomer's list already has them.
            self._streams.append(stream)
            stream.open_frame().info.CopyFrom(info)
            stream.open_frame().cached.extend(map(block_key, scheduler.pool.cached_hashes()))
        if batch and batch.HasField("spellings"):
            if not self._grammars or self._grammars.spellings != batch.spellings:
                self._grammars = Grammars(batch.spellings)
            stream.grammars = self._grammars
        for request in batch.requests if batch else ():
            stream.received += 1
            self._cancel(scheduler, stream.sequences.get(request.id))  # An earlier attempt.
            self._start(engine, info, stream, request)
        for request_id in batch.cancelled if batch else list(stream.sequences):
            self._cancel(scheduler, stream.sequences.get(request_id))
        if batch is None:
            self._streams.remove(stream)

    def _start(
        self, engine: Engine, info: worker_pb2.WorkerInfo, stream: RouterStream, request: worker_pb2.WorkRequest
    ) -> None:
        position = len(request.generated_ids)
        try:
            sequence = to_sequence(request, info, bool(engine.encoder), bool(stream.grammars))
        except RequestError as error:
            refusal = worker_pb2.StepDetail(refusal=error.to_proto())
            return stream.send_detail(request.id, request.attempt, position, refusal)
        stream.sequences[request.id] = sequence
        span = self._tracer.child("generate", request.traceparent)
        sequence.key = Origin(stream, request.id, request.attempt, position, span)
        if request.trial_tokens > 0:
            self._suspects[sequence] = len(sequence.tokens) + request.trial_tokens
        else:
            self._prepare(engine.scheduler, sequence)

    def _prepare(self, scheduler: Scheduler, sequence: Sequence) -> None:
        """A suspect gets all its images, since it cannot leave the line for one while it holds up the others."""
        stream = sequence.key.stream
        start = scheduler.cached_length(sequence) if sequence.images and sequence is not self._accused else 0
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
                (scheduler.isolate if sequence is self._accused else scheduler.add)(sequence)
            if sequence is self._accused:
                self._accused = None

    def _cancel(self, scheduler: Scheduler, sequence: Sequence | None) -> None:
        if sequence:
            forget(sequence)
            if sequence is self._accused:
                self._accused = None
            if self._suspects.pop(sequence, None) is None and not self._preparer.cancel(sequence):
                scheduler.finish(sequence)

    def _hold_trials(self, engine: Engine) -> None:
        """One suspect at a time runs alone, and its router blames it for a crash.

        So no other's step may be in flight from when the router hears of the trial until it has the trial's tokens.
        """
        scheduler = engine.scheduler
        if scheduler.isolated and len(scheduler.isolated.tokens) >= self._trial_ends_at:
            scheduler.end_isolation()
        if scheduler.isolated or self._accused:
            return
        if self._trial_stream and self._trial_stream in self._streams:
            _await_sent(self._trial_stream)
        self._trial_stream = None
        if self._suspects and not engine.has_steps_in_flight:
            suspect = next(iter(self._suspects))
            self._trial_ends_at = self._suspects.pop(suspect)
            stream, request_id, attempt, position, _ = suspect.key
            stream.send_detail(request_id, attempt, position, worker_pb2.StepDetail(on_trial=True))
            _await_sent(stream)
            self._trial_stream, self._accused = stream, suspect
            self._prepare(scheduler, suspect)

    def _tell_cache_events(self, scheduler: Scheduler) -> None:
        if changes := scheduler.pool.take_changes():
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
        scheduler, guessed = engine.scheduler, engine.speculator.counts if engine.speculator else (0, 0, 0)
        pool, shares, line = scheduler.pool, max(1, len(self._streams)), ceil_div(scheduler.max_sequences, 4)
        unstarted = (*scheduler.waiting, *self._suspects, *self._preparer.waiting)
        running, waiting = len(scheduler.running), len(unstarted)
        promised = sum(ceil_div(len(each.tokens), BLOCK_SIZE) for each in unstarted)
        sequences = ceil_div(max(scheduler.max_sequences + line - running - waiting, 0), shares)
        blocks = ceil_div(max(pool.available + ceil_div(pool.size, 8) - promised, 0), shares)
        # Urgent requests may push out all that run, but not grow the line without end.
        lasts = [held[-1] for held in (scheduler.running, scheduler.waiting) if held]
        priorities = [last.priority for last in lasts if last is not scheduler.isolated]
        yields_below = max(priorities, default=None) if waiting < scheduler.max_sequences + line else None
        used, preemptions = pool.size - pool.available, scheduler.preemptions
        for stream in self._streams:
            news = (sequences, blocks, yields_below, stream.received, running, waiting, used, preemptions, guessed)
            if news != stream.told:
                stream.told, credit, load = news, stream.open_frame().credit, stream.open_frame().load
                credit.sequences, credit.blocks, credit.received = sequences, blocks, stream.received
                if yields_below is not None:
                    credit.yields_below = yields_below
                load.running, load.waiting, load.preemptions = running, waiting, preemptions
                load.used_blocks, load.total_blocks = used, pool.size
                load.drafts, load.draft_tokens, load.accepted_tokens = guessed


def _await_sent(stream: RouterStream) -> None:
    stream.outbox.put(sent := threading.Event())
    sent.wait(_SECONDS_TO_ANNOUNCE)
