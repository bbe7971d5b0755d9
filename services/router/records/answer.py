"""One answer, which OpenAI calls a choice and a worker runs as one sequence."""

import asyncio
import itertools
import secrets
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from ...common.errors import RequestError
from ...protocol import inference_pb2, tokenizer_pb2, worker_pb2
from ..telemetry.request_telemetry import RequestTelemetry
from .delta import Delta
from .prompt import Prompt
from .requirement import ANY_WORKER, requirement
from .suspicion import Suspicion

MAX_UNREAD_TOKENS = 1024  # An answer whose client falls further behind is paused.


class Answer:
    """Its prompt, its seeds and `generated` are all that another worker and tokenizer need to resume it."""

    def __init__(self, inbox: "Inbox", prompt: Prompt, index: int, seed: int) -> None:
        self.prompt, self.index = prompt, index
        self.id = next(inbox.ids)
        self.telemetry = inbox.telemetry
        self.priority = prompt.work.priority
        self.queue_order = (self.priority, self.id)  # The lowest goes first.
        self.generated: list[int] = []  # As the workers sent them, so they may run past a stop string.
        self.delivered = 0  # How many of those have been detokenized and put in the inbox.
        self.finish_reason = ""
        self.stop_reason: str | int | None = None  # The stop string or the stop token that ended it.
        self.cached_tokens = self.reasoning_tokens = 0
        self.prompt_logprobs: Sequence[inference_pb2.TokenLogprobs] = ()  # Ids only. Set before the first delta.
        self.pooled = b""  # A pooling model's result, as float32.
        self.block_hashes: list[bytes] = []
        self.siblings: list[Answer] = []  # The prompt's other answers, while they wait for its prompt logprobs.
        self.is_shown = False  # The client may have seen some of it.

        self.attempt = 0  # How many times it has been sent to a worker.
        self.fingerprint = ""  # That of the last worker that it was sent to, with its adapter's digest.
        self._at_first = requirement(ANY_WORKER, prompt.work.adapter)
        self.suspicion = Suspicion()
        self.tokenizer_crashes = 0  # How many tokenizers in a row have died while decoding it.
        self.last_token_at = 0.0
        self.when_read: Callable[[Answer], None] | None = None  # Called once, when the client has caught up.

        self._inbox, self._is_first_of_prompt = inbox, index % inbox.n == 0
        self._seed = seed
        self._call_id_seed = secrets.randbits(64) if prompt.opening.HasField("parsing") else 0

    @property
    def required_fingerprint(self) -> str:
        """Once a worker has contributed, only one with the same weights and kernels would continue identically."""
        return self.fingerprint if self.generated or self.prompt_logprobs else self._at_first

    @property
    def prompt_usage(self) -> tuple[int, int]:
        """The prompt's tokens, and how many were cached. A prompt is counted once, with its first answer."""
        return (len(self.prompt.work.prompt_ids), self.cached_tokens) if self._is_first_of_prompt else (0, 0)

    @property
    def length(self) -> int:
        return len(self.prompt.work.prompt_ids) + len(self.generated)

    @property
    def max_length(self) -> int:
        return len(self.prompt.work.prompt_ids) + self.prompt.work.sampling.max_tokens

    def start_over(self) -> "Answer":
        """Replace it with an empty answer. That has a new id, so frames still on their way are not mistaken for it."""
        new = self._inbox.answers[self.index] = Answer(self._inbox, self.prompt, self.index, self._seed)
        new.queue_order, new.suspicion = self.queue_order, self.suspicion
        self._inbox.unread.pop(self, None)
        return new

    def start_in(self, batch: worker_pb2.RequestBatch) -> worker_pb2.WorkRequest:
        """Add the message that makes a worker start or resume it."""
        request = batch.requests.add()
        request.CopyFrom(self.prompt.work)
        request.id, request.attempt, request.sampling.seed = self.id, self.attempt, self._seed
        request.generated_ids.extend(self.generated)
        if self.generated or self.prompt_logprobs:
            request.sampling.ClearField("prompt_logprobs")
        return request

    def open_in(self, frame: tokenizer_pb2.TokenFrame, repeats_stops: bool = False) -> None:
        """Add the message that makes a tokenizer start or resume decoding it."""
        opening = frame.opened.add()
        opening.CopyFrom(self.prompt.opening)
        if repeats_stops:
            opening.repeats_stops = True
        elif self.prompt.stops:
            opening.MergeFrom(self.prompt.stops)
        opening.id, opening.call_id_seed = self.id, self._call_id_seed
        opening.replayed_ids.extend(self.generated[: self.delivered])

    def deliver(self, delta: Delta) -> bool:
        """Put a delta in the inbox, joined to any that the client has not read yet, so that they cost one write.

        Return whether the worker should stop, because the answer has finished or its client is too far behind.
        """
        self.delivered += len(delta.token_ids)
        self.finish_reason = delta.finish_reason
        if delta.finish_reason and self.stop_reason is None and delta.token_ids:
            last_token = delta.token_ids[-1]
            self.stop_reason = last_token if last_token in self.prompt.reported_stop_ids else None
        self._inbox.wake()
        if (unread := self._inbox.unread.setdefault(self, delta)) is delta:
            return bool(delta.finish_reason)
        unread.extend(delta)
        return bool(delta.finish_reason) or len(unread.token_ids) > self._inbox.max_unread

    def fail(self, error: RequestError) -> None:
        """Fail its whole request, unless this answer has already finished."""
        if not self.finish_reason:
            self._inbox.error = self._inbox.error or error
            self._inbox.wake()


@dataclass(slots=True)
class Inbox:
    """Where a request's answers leave their deltas for the handler that writes to the client.

    Answers point here and not at the request's record. The inbox is emptied when the request ends, so no reference
    cycle keeps the request's images alive until the next garbage collection.
    """

    telemetry: RequestTelemetry
    ids: Iterator[int] = field(default_factory=itertools.count)
    n: int = 1
    answers: list[Answer] = field(default_factory=list)
    max_unread: int = MAX_UNREAD_TOKENS
    unread: OrderedDict[Answer, Delta] = field(default_factory=OrderedDict)
    error: RequestError | None = None
    waiter: asyncio.Future[None] | None = None  # An asyncio.Event would cost more for each token.

    def wake(self) -> None:
        if self.waiter and not self.waiter.done():
            self.waiter.set_result(None)
