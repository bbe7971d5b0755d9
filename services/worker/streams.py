"""The routers' streams, as the step loop sees them: requests in, frames and credit out."""

import queue
from dataclasses import dataclass, field
from typing import NamedTuple

from ..common.errors import RequestError
from ..common.request_limits import check_length, check_sampling, check_token_ids
from ..common.units import ceil_div
from ..protocol import inference_pb2, worker_pb2
from .engine.block_pool import BLOCK_SIZE
from .engine.engine import Engine, Output
from .engine.sequence import Sequence

_OVERFLOW = "the model's logits were not finite: its weights are damaged, or overflow in this --dtype"


@dataclass(eq=False)
class RouterStream:
    """Only `outbox` may be touched by any thread but the step loop's. None in it ends the stream."""

    outbox: "queue.SimpleQueue[worker_pb2.StepFrame | None]" = field(default_factory=queue.SimpleQueue)
    sequences: dict[int, Sequence] = field(default_factory=dict)
    received: int = 0
    granted: tuple[int, int, int] | None = None
    frame: worker_pb2.StepFrame | None = None  # Being filled.
    entries: list[tuple[int, int, int, int]] = field(default_factory=list)  # Its id, attempt, position and count.
    tokens: list[int] = field(default_factory=list)

    def open_frame(self) -> worker_pb2.StepFrame:
        if self.frame is None:
            self.frame = worker_pb2.StepFrame()
        return self.frame

    def flush(self) -> None:
        if self.entries:
            frame = self.open_frame()
            columns = (frame.ids, frame.attempts, frame.positions, frame.counts)
            for column, values in zip(columns, zip(*self.entries, strict=True), strict=True):
                column.extend(values)
            frame.token_ids.extend(self.tokens)
            self.entries, self.tokens = [], []
        if self.frame is not None:
            self.outbox.put(self.frame)
            self.frame = None


class _Origin(NamedTuple):
    stream: RouterStream
    id: int
    attempt: int
    resumed_at: int


class StreamHub:
    """Runs an engine for any number of routers. All methods but `post` belong to the step loop's thread."""

    def __init__(self) -> None:
        self._inbox: queue.SimpleQueue[tuple[RouterStream, worker_pb2.RequestBatch | None]] = queue.SimpleQueue()
        self._streams: list[RouterStream] = []

    def post(self, stream: RouterStream, batch: worker_pb2.RequestBatch | None) -> None:
        """A stream's first batch, which may be empty, opens it. None closes it."""
        self._inbox.put((stream, batch))

    def turn(self, engine: Engine, info: worker_pb2.WorkerInfo) -> None:
        """Take in what has arrived, or wait for something if there is no work. Then run a step, and send its frames."""
        if not engine.busy:
            self._receive(engine, info, *self._inbox.get())
        for _ in range(self._inbox.qsize()):
            self._receive(engine, info, *self._inbox.get())
        for output in engine.step():
            _report(output)
        self._grant_credit(engine)
        for stream in self._streams:
            stream.flush()

    def _receive(
        self, engine: Engine, info: worker_pb2.WorkerInfo, stream: RouterStream, batch: worker_pb2.RequestBatch | None
    ) -> None:
        if stream not in self._streams:
            self._streams.append(stream)
            stream.open_frame().info.CopyFrom(info)
        for request in batch.requests if batch else ():
            stream.received += 1
            if superseded := stream.sequences.pop(request.id, None):
                engine.scheduler.finish(superseded)
            try:
                stream.sequences[request.id] = sequence = _to_sequence(stream, request, info.model)
            except RequestError as error:
                stream.entries.append((request.id, request.attempt, len(request.generated_ids), 0))
                stream.open_frame().details[request.id].refusal.CopyFrom(error.to_proto())
                stream.flush()
            else:
                engine.scheduler.add(sequence)
        for request_id in batch.cancelled if batch else list(stream.sequences):
            if cancelled := stream.sequences.pop(request_id, None):
                engine.scheduler.finish(cancelled)
        if batch is None:
            self._streams.remove(stream)
            stream.outbox.put(None)

    def _grant_credit(self, engine: Engine) -> None:
        """Share out what is spare now, plus a short waiting line. What one router leaves unused goes to the others."""
        scheduler, shares = engine.scheduler, max(1, len(self._streams))
        line = ceil_div(scheduler.max_sequences, 4)
        sequences = scheduler.max_sequences + line - len(scheduler.running) - len(scheduler.waiting)
        promised = sum(ceil_div(len(sequence.tokens), BLOCK_SIZE) for sequence in scheduler.waiting)
        blocks = scheduler.pool.available + ceil_div(scheduler.pool.size, 8) - promised
        for stream in self._streams:
            grant = (ceil_div(max(sequences, 0), shares), ceil_div(max(blocks, 0), shares), stream.received)
            if grant != stream.granted:
                credit, stream.granted = stream.open_frame().credit, grant
                credit.sequences, credit.blocks, credit.received = grant


def _to_sequence(
    stream: RouterStream, request: worker_pb2.WorkRequest, model: inference_pb2.GetModelInfoResponse
) -> Sequence:
    """The kernels index memory with these values, so nothing is taken on trust."""
    sampling, prompt, generated = request.sampling, list(request.prompt_ids), list(request.generated_ids)
    if not 0 < request.vocab_size <= model.vocab_size:
        raise RequestError("vocab_size", f"it must be from 1 to {model.vocab_size}")
    check_token_ids("prompt_ids", prompt, model.vocab_size)
    check_token_ids("generated_ids", generated, model.vocab_size)
    check_sampling(sampling, request.vocab_size)
    check_length("prompt_ids", len(prompt), sampling.max_tokens, model.max_model_len)
    if sampling.max_tokens <= len(generated):
        raise RequestError("max_tokens", f"it must be above the {len(generated)} tokens that the answer already has")
    return Sequence(
        key=_Origin(stream, request.id, request.attempt, len(generated)),
        tokens=prompt + generated,
        prompt_length=len(prompt),
        max_length=len(prompt) + sampling.max_tokens,
        sampling=sampling,
        vocab_size=request.vocab_size,
        stop_ids=frozenset(sampling.stop_token_ids),
    )


def _report(output: Output) -> None:
    sequence, tokens, logprobs, finish_reason = output
    stream, request_id, attempt, resumed_at = sequence.key
    position = len(sequence.tokens) - sequence.prompt_length - len(tokens)
    stream.entries.append((request_id, attempt, position, len(tokens)))
    stream.tokens += tokens
    if not (logprobs or finish_reason or position == resumed_at):
        return
    detail = stream.open_frame().details[request_id]
    if position == resumed_at:
        detail.cached_tokens = sequence.cached_tokens or 0
    for token, (chosen, top_ids, top_values) in zip(tokens, logprobs or (), strict=False):
        entry = detail.logprobs.add(chosen=inference_pb2.Logprob(token_id=token, logprob=chosen))
        for top_id, value in zip(top_ids, top_values, strict=True):
            entry.top.add(token_id=top_id, logprob=value)
    if finish_reason == "error":
        detail.refusal.reason = _OVERFLOW
    else:
        detail.finish_reason = finish_reason
    if finish_reason:
        del stream.sequences[request_id]
