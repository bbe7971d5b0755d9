"""The step loop's body: schedule, launch, read."""

import functools
import itertools
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from ...common.errors import RequestError, internal
from .acceptance import accept, accept_if_ordinary, retract
from .images import Encoder
from .scheduled import Scheduled
from .scheduler import Scheduler
from .sequence import MaskSource, Rows, Sequence
from .step import FAILED_TOKEN, Logprobs, Mask, Masks, Runner, StepResult

# For the masks of one request's choices in one step. They get as long as the last step took, if that is more.
MASK_SECONDS = 0.02
_LEAST_PREFILL, _MEMORY = 32, 0.9  # The steps that count towards the prefill rate, and how much of it each one keeps.

OVERFLOW = internal("the model's logits were not finite: its weights are damaged, or overflow in this --dtype")


@dataclass(slots=True)
class Output:
    sequence: Sequence
    tokens: list[int]  # Already appended to the sequence's.
    logprobs: list[Logprobs] | None
    finish_reason: str  # "stop", "length", "error", or empty.
    scores: list[Logprobs] | None = None  # Of the prompt's next tokens, from its second on.
    error: RequestError | None = None
    pooled: bytes = b""


@dataclass(slots=True)
class _Unmasked:
    """The guided sequences that got no mask in a step. Whatever it samples for them is dropped."""

    # These had no token to choose. With no error, the answer is whole.
    dead_ends: dict[Sequence, RequestError | None] = field(default_factory=dict)
    deferred: set[Sequence] = field(default_factory=set)  # Their request had used up its time.


class _Launched(NamedTuple):
    scheduled: Scheduled
    wait: Callable[[], StepResult]
    unmasked: _Unmasked


class Speculation(Protocol):
    """Speculative decoding, which `speculation/` implements."""

    @property
    def counts(self) -> tuple[int, int, int]:
        """The drafts so far, the tokens in them, and how many of those were accepted."""
        ...

    def propose(self, scheduler: Scheduler, has_steps_in_flight: bool) -> bool: ...

    def fill(self, scheduled: Scheduled) -> None: ...

    def record(self, scheduled: Scheduled, outcomes: list[tuple[int, int]]) -> None: ...


class Engine:
    """Belongs to one thread, but for `progress`."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        encoder: Encoder | None = None,
        speculator: Speculation | None = None,
    ) -> None:
        self.scheduler, self.encoder, self.speculator = scheduler, encoder, speculator
        self._runner = runner
        self._steps = 0
        self._in_flight: deque[_Launched] = deque()
        self._outputs: list[Output] | None = None  # Of the step that has been read in this turn.
        self._last_seconds = self._mask_seconds = 0.0  # The last turn without its masks, and this turn's masks.
        self._prefill_tokens = self._prefill_seconds = 0.0
        self._prefilled = 0  # In the step that has been read in this turn.

    @property
    def busy(self) -> bool:
        scheduler = self.scheduler
        held = self._in_flight or scheduler.running or scheduler.waiting or scheduler.adapters.waiting
        return bool(held) or scheduler.cache.exchange.has_orders

    @property
    def prefill_rate(self) -> int:
        """In tokens a second, lately, or 0 before the first prompt."""
        return int(self._prefill_tokens / self._prefill_seconds) if self._prefill_seconds else 0

    @property
    def has_steps_in_flight(self) -> bool:
        return bool(self._in_flight)

    @property
    def progress(self) -> int:
        """A count that keeps changing while a busy engine works, and stands still if it hangs."""
        return self._steps + self._runner.progress

    def step(self, launch: bool = True) -> list[Output]:
        """Launch as far ahead as the runner allows, and read the oldest step."""
        start, self._mask_seconds = time.monotonic(), 0.0
        # A mask waits for its sequence's last token. With at most one step before its own, a turn still reads only one.
        depth = 0 if not launch else self._runner.depth if self.scheduler.piped else min(self._runner.depth, 2)
        if launch and self.speculator and self.speculator.propose(self.scheduler, bool(self._in_flight)):
            depth = 1
        while self._outputs is None and (room := depth - len(self._in_flight)) > 0:
            if not (scheduled := self.scheduler.schedule(room)):
                break
            if self.speculator:
                self.speculator.fill(scheduled)
            unmasked = _Unmasked()
            if scheduled.guided:
                wait = self._runner.launch(scheduled.step, functools.partial(self._make_masks, scheduled, unmasked))
            else:
                wait = self._runner.launch(scheduled.step)
            self._in_flight.append(_Launched(scheduled, wait, unmasked))
        if self._outputs is None and self._in_flight:
            self._read_oldest()
        outputs, self._outputs = self._outputs, None
        self._last_seconds = time.monotonic() - start - self._mask_seconds
        if outputs is not None and self._prefilled >= _LEAST_PREFILL:
            self._prefill_tokens = _MEMORY * self._prefill_tokens + self._prefilled
            self._prefill_seconds = _MEMORY * self._prefill_seconds + self._last_seconds
        return outputs or []

    def _make_masks(self, scheduled: Scheduled, unmasked: _Unmasked) -> Masks:
        """For a step whose forward pass is under way.

        A mask's cost is known only once it is made, and a request may have 128 choices. So those that find their
        request's time used up take the same step again. That changes when they get a token, and never which.
        """
        if any(sequence.tokens_in_flight > 1 for sequence in scheduled.guided):
            self._read_oldest()
        masks: Masks = {}
        spent, most = defaultdict[object, float](float), max(MASK_SECONDS, self._last_seconds)
        drafts = _drafts_by_row(scheduled)
        for sequence in scheduled.guided:
            if sequence.finished or not (guide := sequence.guide):
                continue
            if spent[sequence.rules] > most and sequence in scheduled.retractable:
                unmasked.deferred.add(sequence)
                sequence.drafting = True
                continue
            start = time.monotonic()
            try:
                if (mask := guide.next_mask()) is None:
                    unmasked.dead_ends[sequence] = None
                elif sequence in drafts and not guide.settled:
                    masks |= _masks_for_draft(guide, mask, *drafts[sequence], start + most - spent[sequence.rules])
                else:
                    masks[sequence.slot], sequence.has_last_mask = mask, guide.settled
            except RequestError as error:
                unmasked.dead_ends[sequence] = error
            spent[sequence.rules] += time.monotonic() - start
        self._mask_seconds += sum(spent.values())
        return masks

    def _read_oldest(self) -> None:
        scheduled, wait, unmasked = self._in_flight.popleft()
        result, row, outputs, outcomes = wait(), 0, list[Output](), []
        tokens = result.tokens
        for rows in scheduled.rows:
            sequence, scores, samples, draft = rows
            if sequence.finished:  # It was cancelled, or it ended in the step before this one.
                pass
            elif (
                rows is sequence.decode_rows and not sequence.has_logprobs and accept_if_ordinary(sequence, tokens[row])
            ):
                outputs.append(Output(sequence, [tokens[row]], None, ""))
            elif sequence in unmasked.deferred:
                retract(sequence)
            else:
                outputs.append(self._take(rows, result, row, unmasked.dead_ends))
                if draft:
                    outcomes.append((len(draft), sum(map(int.__eq__, draft, outputs[-1].tokens))))
            row += scores + samples
        self._steps, self._outputs, self._prefilled = self._steps + 1, outputs, sum(scheduled.step.counts) - row
        if self.speculator and scheduled.step.slots:
            self.speculator.record(scheduled, outcomes)

    def _take(
        self, rows: Rows, result: StepResult, first: int, dead_ends: dict[Sequence, RequestError | None]
    ) -> Output:
        sequence, scores, logprobs = rows.sequence, None, None
        if sequence.pooling:
            self.scheduler.finish(sequence)
            try:
                return Output(sequence, [], None, "stop", pooled=sequence.pooling.finish(result.words[first]))
            except RequestError as error:
                return Output(sequence, [], None, "error", error=error)
        if rows.scores:
            top = min(sequence.sampling.prompt_logprobs, sequence.vocab_size)
            scores, first = [result.logprobs(first + index, top) for index in range(rows.scores)], first + rows.scores
            if not all(score.rank for score in scores):
                self.scheduler.finish(sequence)
                return Output(sequence, [], None, "error", error=OVERFLOW)
            if not rows.samples:
                return Output(sequence, [], None, "", scores)
        if sequence in dead_ends:
            self.scheduler.finish(sequence)
            return Output(sequence, [], None, "error" if dead_ends[sequence] else "stop", scores, dead_ends[sequence])
        tokens, reason = accept(self.scheduler, sequence, rows.draft, result.tokens[first : first + rows.samples])
        if sequence.has_logprobs:
            top = min(sequence.sampling.logprobs, sequence.vocab_size)
            logprobs = [result.logprobs(first + index, top) for index in range(len(tokens))]
        return Output(sequence, tokens, logprobs, reason, scores, OVERFLOW if reason == "error" else None)


def _drafts_by_row(scheduled: Scheduled) -> dict[Sequence, tuple[list[int], int]]:
    """Each draft, with the first of its sequence's sampled rows."""
    firsts = itertools.accumulate((rows.scores + rows.samples for rows in scheduled.rows), initial=0)
    return {rows.sequence: (rows.draft, row) for rows, row in zip(scheduled.rows, firsts, strict=False) if rows.draft}


def _masks_for_draft(guide: MaskSource, mask: Mask, draft: list[int], first_row: int, deadline: float) -> Masks:
    """Where the masks end, the draft is made wrong, so that nothing is taken from the rows after it."""
    masks = [mask, *guide.masks_along(mask, draft, deadline)]
    if len(masks) <= len(draft):
        draft[len(masks) - 1] = FAILED_TOKEN
    return {~(first_row + ahead): masks[min(ahead, len(masks) - 1)] for ahead in range(len(draft) + 1)}
