"""The step loop's body: schedule, launch, read."""

import functools
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ...common.errors import RequestError
from .images import Encoder
from .scheduler import Scheduled, Scheduler
from .sequence import Rows, Sequence
from .step import Logprobs, Masks, Runner, StepResult

if TYPE_CHECKING:
    from ..speculation.speculator import Speculator

_OVERFLOW = RequestError("", "the model's logits were not finite: its weights are damaged, or overflow in this --dtype")


@dataclass(slots=True)
class Output:
    sequence: Sequence
    tokens: list[int]  # Already appended to the sequence's.
    logprobs: list[Logprobs] | None
    finish_reason: str  # "stop", "length", "error", or empty.
    scores: list[Logprobs] | None = None  # Of the prompt's next tokens, from its second on.
    error: RequestError | None = None


class _Launched(NamedTuple):
    plan: Scheduled
    wait: Callable[[], StepResult]
    dead_ends: dict[Sequence, RequestError | None]  # These had no token to choose. With no error, the answer is whole.


class Engine:
    """Belongs to one thread, but for `progress`."""

    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        encoder: Encoder | None = None,
        speculator: "Speculator | None" = None,
    ) -> None:
        self.scheduler, self.encoder, self.speculator = scheduler, encoder, speculator
        self._runner = runner
        self._steps = 0
        self._in_flight: deque[_Launched] = deque()
        self._outputs: list[Output] | None = None  # Of the step that has been read in this turn.

    @property
    def busy(self) -> bool:
        return bool(self._in_flight or self.scheduler.running or self.scheduler.waiting)

    @property
    def has_steps_in_flight(self) -> bool:
        return bool(self._in_flight)

    @property
    def progress(self) -> int:
        """A count that keeps changing while a busy engine works, and stands still if it hangs."""
        return self._steps + self._runner.progress

    def step(self, launch: bool = True) -> list[Output]:
        """Launch as far ahead as the runner allows, and read the oldest step."""
        # A mask waits for its sequence's last token. With at most one step before its own, a turn still reads only one.
        depth = 0 if not launch else self._runner.depth if self.scheduler.piped else min(self._runner.depth, 2)
        if launch and self.speculator and self.speculator.propose(self.scheduler, bool(self._in_flight)):
            depth = 1
        while self._outputs is None and (room := depth - len(self._in_flight)) > 0:
            if not (plan := self.scheduler.schedule(room)):
                break
            if self.speculator:
                self.speculator.fill(plan)
            dead_ends: dict[Sequence, RequestError | None] = {}
            if plan.guided:
                wait = self._runner.launch(plan.step, functools.partial(self._make_masks, plan.guided, dead_ends))
            else:
                wait = self._runner.launch(plan.step)
            self._in_flight.append(_Launched(plan, wait, dead_ends))
        if self._outputs is None and self._in_flight:
            self._read_oldest()
        outputs, self._outputs = self._outputs, None
        return outputs or []

    def _make_masks(self, guided: list[Sequence], dead_ends: dict[Sequence, RequestError | None]) -> Masks:
        """For a step whose forward pass is under way. Whatever is sampled for a sequence that gets none is dropped."""
        if any(sequence.awaited > 1 for sequence in guided):
            self._read_oldest()
        masks: Masks = {}
        for sequence in guided:
            if sequence.finished or not sequence.guide:
                continue
            try:
                mask = sequence.guide.next_mask()
            except RequestError as error:
                dead_ends[sequence] = error
                continue
            if mask is None:
                dead_ends[sequence] = None
                continue
            masks[sequence.slot], sequence.has_last_mask = mask, sequence.guide.settled
        return masks

    def _read_oldest(self) -> None:
        plan, wait, dead_ends = self._in_flight.popleft()
        result, row, outputs, outcomes = wait(), 0, list[Output](), []
        tokens, accept_if_ordinary = result.tokens, self.scheduler.accept_if_ordinary
        for rows in plan.rows:
            sequence, scores, samples, draft = rows
            if sequence.finished:  # It was cancelled, or it ended in the step before this one.
                pass
            elif rows is sequence.steady and not sequence.has_logprobs and accept_if_ordinary(sequence, tokens[row]):
                outputs.append(Output(sequence, [tokens[row]], None, ""))
            else:
                outputs.append(self._take(rows, result, row, dead_ends))
                if draft:
                    outcomes.append((len(draft), sum(map(int.__eq__, draft, outputs[-1].tokens))))
            row += scores + samples
        self._steps, self._outputs = self._steps + 1, outputs
        if self.speculator:
            self.speculator.record(plan, outcomes)

    def _take(
        self, rows: Rows, result: StepResult, first: int, dead_ends: dict[Sequence, RequestError | None]
    ) -> Output:
        sequence, scores, logprobs = rows.sequence, None, None
        if rows.scores:
            top = min(sequence.sampling.prompt_logprobs, sequence.vocab_size)
            scores, first = [result.logprobs(first + index, top) for index in range(rows.scores)], first + rows.scores
            if not all(score.rank for score in scores):
                self.scheduler.finish(sequence)
                return Output(sequence, [], None, "error", error=_OVERFLOW)
            if not rows.samples:
                return Output(sequence, [], None, "", scores)
        if sequence in dead_ends:
            self.scheduler.finish(sequence)
            return Output(sequence, [], None, "error" if dead_ends[sequence] else "stop", scores, dead_ends[sequence])
        tokens, reason = self.scheduler.accept(sequence, rows.draft, result.tokens[first : first + rows.samples])
        if sequence.has_logprobs:
            top = min(sequence.sampling.logprobs, sequence.vocab_size)
            logprobs = [result.logprobs(first + index, top) for index in range(len(tokens))]
        return Output(sequence, tokens, logprobs, reason, scores, _OVERFLOW if reason == "error" else None)
