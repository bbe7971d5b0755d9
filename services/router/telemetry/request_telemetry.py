"""Records each request in the metrics, in its trace and in the log. None of the client's text is kept but its id."""

import re
import time
from collections import Counter
from collections.abc import Mapping, Sequence

from ...common.errors import Failure, RequestError
from ...common.lifecycle.reporter import Reporter
from ...common.net.tracing import Tracer
from ...common.requests.limits import MAX_REQUEST_ID_LENGTH
from ...protocol import common_pb2, inference_pb2
from .model_stats import ModelStats

REQUEST_ID_HEADER = "x-request-id"

_QUOTED = re.compile(r"""(?<!\w)(['"])(?:\\.|(?!\1).)*(?:\1|$)""")
_TRACED_SETTINGS = ("max_tokens", "temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty", "seed")


def id_in_headers(headers: Mapping[str, str]) -> str:
    """The X-Request-Id, or an empty string. Proxies add it, so a malformed one is no reason to refuse a request."""
    given = headers.get(REQUEST_ID_HEADER, "")
    return given if given.isascii() and given.isprintable() and len(given) <= MAX_REQUEST_ID_LENGTH else ""


def _for_the_log(error: RequestError) -> str:
    """Strip the client's text from an error. It may be between quotes, or in a library's message after a colon."""
    reason = _QUOTED.sub("…", error.reason).partition(": ")[0]
    return f"{error.field}: {reason}" if error.field else reason


class Telemetry:
    """What the telemetry of all requests shares."""

    def __init__(self, tracer: Tracer, log: Reporter | None) -> None:
        self.tracer, self.log = tracer, log
        self.failures = Counter({failure.name.lower(): 0 for failure in Failure})

    def count_refusal(self, error: RequestError) -> None:
        """For a request that an API refused before admission."""
        self.failures[error.failure.name.lower()] += 1

    def log_refusal(self, id: str, call: str, error: RequestError) -> None:
        """For a call that has no RequestTelemetry to log how it ended."""
        if self.log:
            outcome, reason = error.failure.name.lower(), _for_the_log(error)
            self.log.log("info", f"{id}: {outcome} for {call}: {reason}", id=id, outcome=outcome, reason=reason)


class RequestTelemetry:
    def __init__(self, telemetry: Telemetry, request_id: str, operation: str, headers: Mapping[str, str]) -> None:
        """`operation` is OpenTelemetry's name for it, such as "chat"."""
        self.id = request_id
        self.arrived_at = time.monotonic()
        self._telemetry, self._operation = telemetry, operation
        self._span = telemetry.tracer.request(self._operation, headers)
        self.traceparent = self._span.traceparent
        self._model, self._stats = "", _NO_MODEL
        self._sampling = common_pb2.Sampling()
        self._placed_at = self._first_token_at = 0.0
        self._placements = 0
        self._workers: dict[str, None] = {}  # An ordered set.

    @property
    def is_placed(self) -> bool:
        return self._placements > 0

    def set_model(self, model: str, stats: ModelStats) -> None:
        self._model, self._stats = model, stats

    def queued(self, sampling: common_pb2.Sampling) -> None:
        self._sampling, self._queued_at = sampling, time.monotonic()
        self._span.event("queued")

    def placed(self, worker: str) -> None:
        if not self._placements:
            self._placed_at = time.monotonic()
            self._stats.queue_time.observe(self._placed_at - self._queued_at)
        self._placements += 1
        self._workers[worker] = None
        self._span.event("placed", {"tokenyard.worker": worker})

    def moved(self, cause: str, worker: str) -> None:
        """It was queued again. `worker` is the one that it left, or empty if a slow client was the cause."""
        self._stats.moved[cause] += 1
        self._span.event("moved", {"tokenyard.cause": cause} | ({"tokenyard.worker": worker} if worker else {}))
        if worker and (log := self._telemetry.log):
            log.log("info", f"{self.id}: moved off {worker} by a {cause}", id=self.id, cause=cause, worker=worker)

    def started_over(self) -> None:
        self._span.event("started over")
        if log := self._telemetry.log:
            log.log("info", f"{self.id}: starts over, since no worker with its fingerprint is left", id=self.id)

    def first_token(self, prompt_tokens: int, cached_tokens: int) -> None:
        """Called once for each of the request's answers."""
        self._stats.prompt_tokens += prompt_tokens
        self._stats.cached_tokens += cached_tokens
        if not self._first_token_at:
            self._first_token_at = time.monotonic()
            self._stats.first_token.observe(self._first_token_at - self.arrived_at)
            self._span.event("first token")

    def end(
        self, usage: inference_pb2.Usage, finish_reasons: Sequence[str], longest: int, failure: RequestError | None
    ) -> None:
        """There is a finish reason for each answer. If one is empty and nothing failed, the client has left."""
        now, stats = time.monotonic(), self._stats
        error = failure.failure.name.lower() if failure else ""
        is_complete = not error and bool(finish_reasons) and all(finish_reasons)
        outcome = error or (finish_reasons[0] if is_complete else "abort")
        (self._telemetry.failures if error else stats.finished)[outcome] += 1
        if is_complete:
            stats.whole_request.observe(now - self.arrived_at)
            stats.decode_time.observe(now - self._first_token_at)
            stats.prefill_time.observe(self._first_token_at - self._placed_at)
            stats.inference_time.observe(now - self._placed_at)
            stats.longest_answer.observe(longest)
            stats.prompt_length.observe(usage.prompt_tokens)
            stats.answer_length.observe(usage.completion_tokens)
            if (length := usage.completion_tokens / len(finish_reasons)) > 1:
                stats.per_token.observe((now - self._first_token_at) / (length - 1))
        if self._span.recording:
            attributes = self._attributes(usage, list(finish_reasons) if is_complete else [outcome])
            self._span.end(attributes, error, f"{self._operation} {self._model}".strip())
        if self._telemetry.log:
            self._log(self._telemetry.log, usage, outcome, _for_the_log(failure) if failure else "", now)

    def _attributes(self, usage: inference_pb2.Usage, outcomes: list[str]) -> dict[str, object]:
        attributes: dict[str, object] = {"operation.name": self._operation, "provider.name": "tokenyard"}
        if self._model:
            attributes |= {"request.model": self._model, "response.model": self._model}
        if usage.prompt_tokens:
            given = {field.name: value for field, value in self._sampling.ListFields()}
            attributes |= {f"request.{name}": given[name] for name in _TRACED_SETTINGS if name in given}
            attributes |= {
                "response.id": self.id,
                "response.finish_reasons": outcomes,
                "usage.input_tokens": usage.prompt_tokens,
                "usage.output_tokens": usage.completion_tokens,
                "usage.cache_read.input_tokens": usage.cached_tokens,
            }
        return {f"gen_ai.{name}": value for name, value in attributes.items()}

    def _log(self, log: Reporter, usage: inference_pb2.Usage, outcome: str, reason: str, now: float) -> None:
        seconds = round(now - self.arrived_at, 4)
        line = (
            f"{self.id}: {outcome} after {usage.prompt_tokens} + {usage.completion_tokens} tokens and {seconds:.3f} s"
        )
        if self._workers:
            line += f", on {' and '.join(self._workers)}"
        log.log(
            "info",
            f"{line}: {reason}" if reason else line,
            id=self.id,
            model=self._model,
            outcome=outcome,
            reason=reason or None,
            workers=list(self._workers),
            prompt_tokens=usage.prompt_tokens,
            cached_tokens=usage.cached_tokens,
            completion_tokens=usage.completion_tokens,
            seconds=seconds,
            first_token_seconds=round(self._first_token_at - self.arrived_at, 4) if self._first_token_at else None,
            attempts=self._placements,
            trace_id=self.traceparent[3:35] or None,
        )


_NO_MODEL = ModelStats()  # It stands in until a request's model is known, and is never exported.
