"""One router's stream: its sequences, and the frame that is being filled for it."""

import itertools
import queue
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from ...common.net.tracing import Span
from ...protocol import inference_pb2, worker_pb2
from ..engine.engine import Output
from ..engine.sequence import Sequence
from ..engine.step import Logprobs
from ..guidance.grammar import Grammars
from ..guidance.rules import Rules


@dataclass(eq=False)
class RouterStream:
    """Only `outbox` and `greeted` are for any thread but the main loop's.

    None in the outbox ends the stream, and an event there is set once all before it has been sent.
    """

    outbox: "queue.SimpleQueue[worker_pb2.StepFrame | threading.Event | None]" = field(
        default_factory=queue.SimpleQueue
    )
    greeted: bool = False  # Its first frame is in the outbox.
    sequences: dict[int, Sequence] = field(default_factory=dict)
    # By request id: a prompt's logprobs so far. They are put into words as they come, and sent with the first token.
    scores: dict[int, worker_pb2.StepDetail] = field(default_factory=dict)
    prefetches: dict[int, Future[None]] = field(default_factory=dict)
    grammars: Grammars | None = None
    rules: dict[int, Rules] = field(default_factory=dict)  # By the router's id for them.
    received: int = 0
    told: object = None  # The credit and the load that it last heard.
    told_adapters: worker_pb2.AdapterTable | None = None
    told_resident: list[str] | None = None
    frame: worker_pb2.StepFrame | None = None  # Being filled.
    entries: list[int] = field(default_factory=list)  # An id, an attempt, a position and a count for each.
    tokens: list[int] = field(default_factory=list)
    steps: int = 0  # How many have added to them.

    @property
    def is_urgent(self) -> bool:
        """Whether its frame has more than tokens from the middle of answers, the load, and the cache's events."""
        frame = self.frame
        return frame is not None and bool(frame.details or frame.wanted_images or frame.HasField("info"))

    def open_frame(self) -> worker_pb2.StepFrame:
        if self.frame is None:
            self.frame = worker_pb2.StepFrame()
        return self.frame

    def send_detail(self, request_id: int, attempt: int, position: int, detail: worker_pb2.StepDetail) -> None:
        """At once, in an entry with no tokens."""
        self.entries += request_id, attempt, position, 0
        self.open_frame().details[request_id].CopyFrom(detail)
        self.flush()

    def add_cache_events(self, events: worker_pb2.StepFrame) -> None:
        if self.frame and (self.frame.cached or self.frame.evicted):
            self.flush()  # One frame's events have no order.
        self.open_frame().MergeFrom(events)

    def flush(self) -> None:
        if self.entries:
            frame = self.open_frame()
            if self.steps > 1:
                frame.steps = self.steps
                self._join_entries()
            columns = (frame.ids, frame.attempts, frame.positions, frame.counts)
            for index, column in enumerate(columns):
                column.extend(self.entries[index :: len(columns)])
            frame.token_ids.extend(self.tokens)
            self.entries, self.tokens, self.steps = [], [], 0
        if self.frame is not None:
            self.outbox.put(self.frame)
            self.frame, self.greeted = None, True

    def _join_entries(self) -> None:
        """Into one for each answer."""
        answers: dict[tuple[int, int], tuple[int, list[int]]] = {}
        tokens, fields = iter(self.tokens), [iter(self.entries)] * 4
        for request_id, attempt, position, count in zip(*fields, strict=True):
            answers.setdefault((request_id, attempt), (position, []))[1].extend(itertools.islice(tokens, count))
        self.entries = [each for key, (position, own) in answers.items() for each in (*key, position, len(own))]
        self.tokens = [token for _, own in answers.values() for token in own]


class Origin(NamedTuple):
    """A sequence's key."""

    stream: RouterStream
    id: int
    attempt: int
    resumed_at: int
    span: Span


def report(output: Output) -> None:
    sequence, tokens, finish_reason = output.sequence, output.tokens, output.finish_reason
    stream, request_id, attempt, resumed_at, span = sequence.key
    if output.scores:
        entries = stream.scores.setdefault(request_id, worker_pb2.StepDetail()).prompt_logprobs
        for score in output.scores:
            _describe(entries.add(), sequence.tokens[len(entries)], score)
    if not (tokens or finish_reason):
        return
    position = len(sequence.tokens) - sequence.prompt_length - len(tokens)
    stream.entries += request_id, attempt, position, len(tokens)
    stream.tokens += tokens
    if not (output.logprobs or finish_reason or position == resumed_at):
        return
    logprobs, error = output.logprobs, output.error
    detail = stream.open_frame().details[request_id]
    if position == resumed_at:
        detail.cached_tokens = sequence.cached_tokens or 0
        if request_id in stream.scores and not error:
            detail.MergeFrom(stream.scores.pop(request_id))
        span.event("first token")
    for token, own in zip(tokens, logprobs or (), strict=False):
        _describe(detail.logprobs.add(), token, own)
    if error:
        detail.refusal.CopyFrom(error.to_proto())
    else:
        detail.finish_reason, detail.pooled = finish_reason, output.pooled
    if finish_reason:
        forget(sequence, error=error.failure.name.lower() if error else "")


def _describe(entry: inference_pb2.TokenLogprobs, token: int, logprobs: Logprobs) -> None:
    entry.chosen.token_id, entry.chosen.logprob, entry.chosen.rank = token, logprobs.chosen, logprobs.rank
    for top_id, value in zip(logprobs.top_ids, logprobs.top_values, strict=True):
        entry.top.add(token_id=top_id, logprob=value)


def forget(sequence: Sequence, error: str = "") -> None:
    stream, request_id, attempt, resumed_at, span = sequence.key
    del stream.sequences[request_id]
    stream.scores.pop(request_id, None)
    if span.recording:
        counts = {
            "tokenyard.attempt": attempt,
            "tokenyard.resumed_at": resumed_at,
            "tokenyard.cached_tokens": sequence.cached_tokens or 0,
            "tokenyard.tokens": len(sequence.tokens) - sequence.prompt_length - resumed_at,
        }
        span.end(counts, error)
