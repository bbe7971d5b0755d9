"""The step loop's body: schedule, launch, read."""

from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from .scheduler import Scheduled, Scheduler
from .sequence import Sequence
from .step import Logprobs, Runner, StepResult


class Output(NamedTuple):
    sequence: Sequence
    tokens: list[int]  # Already appended to the sequence's.
    logprobs: list[Logprobs] | None
    finish_reason: str  # "stop", "length", "error", or empty.


class Engine:
    """Belongs to one thread, but for `progress`."""

    def __init__(self, scheduler: Scheduler, runner: Runner) -> None:
        self.scheduler = scheduler
        self._runner = runner
        self._steps = 0
        self._in_flight: deque[tuple[Scheduled, Callable[[], StepResult]]] = deque()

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
        """Launch as far ahead as the runner allows, then read the oldest step."""
        depth = self._runner.depth if launch else 0
        while (room := depth - len(self._in_flight)) > 0 and (plan := self.scheduler.schedule(room)):
            self._in_flight.append((plan, self._runner.launch(plan.step)))
        if not self._in_flight:
            return []
        plan, wait = self._in_flight.popleft()
        result, outputs, end = wait(), [], 0
        self._steps += 1
        for sequence, draft in plan.samplers:
            first, end = end, end + 1 + len(draft)
            if sequence.finished:  # It was cancelled, or it ended in the step before this one.
                continue
            tokens, reason = self.scheduler.accept(sequence, draft, result.tokens[first:end])
            logprobs = None
            if sequence.sampling.HasField("logprobs"):
                top = min(sequence.sampling.logprobs, sequence.vocab_size)
                logprobs = [result.logprobs(first + index, top) for index in range(len(tokens))]
            outputs.append(Output(sequence, tokens, logprobs, reason))
        return outputs
