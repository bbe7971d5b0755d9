"""How many tokens to draft for each sequence, from the measured acceptance rate and the measured cost of a draft.

Costs are in plain steps: what the same sequences take to decode one token each.
"""

import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Protocol

from ..engine.scheduled import Scheduled
from ..engine.scheduler import Scheduler
from ..engine.sequence import Sequence

_PLAIN_STEP_EVERY = 64  # The measure that all others are held against must stay fresh.
_PROBE_EVERY = 32
_RISKED = 0.01  # Of the time, on probes and on a draft model's catching up, for as long as drafting earns nothing.
_MOST_SAVED = 8
_WARM_UP_TOKENS = 32  # So many are drafted whatever they cost. A few slow or wrong ones prove nothing.
_MARGIN = 0.05  # Chances are estimates. A draft token that would barely pay gains nothing, and may lose.


class Mean:
    """Of the latest `memory` samples or so. It starts from a prior that weighs as much as a few."""

    def __init__(self, prior: float, weight: float, memory: float) -> None:
        self.value, self._weight, self._memory = prior, weight, memory

    def add(self, total: float, count: float = 1) -> None:
        self.value = (self.value * self._weight + total) / (self._weight + count)
        self._weight = min(self._weight + count, self._memory)


class Drafter(Protocol):
    def chances(self, sequence: Sequence, may_invest: bool) -> list[float]:
        """For each token that it could draft: how likely it is that this one and all before it are right.

        Unless it `may_invest`, there are none for a sequence that it would first have to catch up with.
        """
        ...

    def catch_up(self, sequences: list[Sequence]) -> list[Sequence]:
        """Feed the drafter up to one step of the tokens that it lacks. Return the sequences that it can draft for."""
        return sequences

    def draft(self, drafts: list[tuple[Sequence, list[int]]]) -> None:
        """Fill in each list. The sequences have blocks for those tokens."""
        ...

    def learn(self, drafted: int, accepted: int) -> None:
        return


class Speculator:
    def __init__(self, drafter: Drafter, clock: Callable[[], float] = time.perf_counter) -> None:
        self.drafts = self.draft_tokens = self.accepted_tokens = 0
        self._drafter, self.clock, self._last_read = drafter, clock, 0.0
        # Of one more draft token for every sequence, by the size of the batch. It is low until it is measured.
        self._costs: defaultdict[int, Mean] = defaultdict(lambda: Mean(0.1, 1, 100))
        self._plain_seconds: deque[float] = deque(maxlen=3)
        self._plain_size = self._since_plain = self._since_draft = 0
        self._balance = 0.0  # What drafting has earned lately, and the share of time that it may risk.
        self._invested = 0.0  # Seconds of catching up since the last step was read.

    @property
    def counts(self) -> tuple[int, int, int]:
        return self.drafts, self.draft_tokens, self.accepted_tokens

    def propose(self, scheduler: Scheduler, has_steps_in_flight: bool) -> bool:
        """Give sequences room for drafts. True: no step may be launched behind another, since they need its tokens."""
        size = len(scheduler.running)
        if not (scheduler.has_room_for_drafts and self._knows_plain(size)) or self._since_plain >= _PLAIN_STEP_EVERY:
            return False
        if is_warming_up := self.draft_tokens < _WARM_UP_TOKENS:
            self._balance = max(self._balance, 0)
        chances, may_invest = {}, self._balance >= 0
        for sequence in scheduler.running:
            if sequence.takes_drafts and (own := self._drafter.chances(sequence, may_invest)):
                chances[sequence] = own
        lengths = _best_lengths(chances, size, self._costs[size.bit_length()].value)
        is_probe_due = is_warming_up or self._since_draft >= _PROBE_EVERY  # What was measured may have changed.
        if not lengths and may_invest and is_probe_due:
            lengths = {sequence: min(len(own), 2) for sequence, own in chances.items()}
        if lengths and not has_steps_in_flight:
            start = self.clock()
            for sequence in self._drafter.catch_up(list(lengths)):
                sequence.draft = [0] * lengths[sequence]
            self._invested += self.clock() - start
        return bool(lengths)

    def fill(self, scheduled: Scheduled) -> None:
        """Fill in the drafts that the step has found room for."""
        if drafts := [(rows.sequence, rows.draft) for rows in scheduled.rows if rows.draft]:
            self._drafter.draft(drafts)

    def record(self, scheduled: Scheduled, outcomes: list[tuple[int, int]]) -> None:
        """A step has been read. Each outcome is how many tokens a draft had, and how many were right."""
        now, step, invested = self.clock(), scheduled.step, self._invested
        seconds, self._last_read, self._invested = now - self._last_read - invested, now, 0.0
        for drafted, accepted in outcomes:
            self._drafter.learn(drafted, accepted)
            self.drafts += 1
            self.draft_tokens += drafted
            self.accepted_tokens += accepted
        size = len(step.slots)
        if invested and self._plain_seconds:
            self._balance -= invested / statistics.median(self._plain_seconds)
        if (
            step.admissions
            or sum(step.counts) != sum(step.samples) + scheduled.refed
            or any(rows.scores for rows in scheduled.rows)
        ):
            return  # It also fed a prompt, so its time says nothing.
        if outcomes and self._knows_plain(size):
            proposed, right = (sum(column) / size for column in zip(*outcomes, strict=True))
            # A draft token that seems to cost more than two steps has met some pause of the machine's.
            extra = min(max(seconds / statistics.median(self._plain_seconds) - 1, 0), 2 * proposed)
            self._costs[size.bit_length()].add(extra, proposed)
            self._balance = min(self._balance + right - extra, _MOST_SAVED)
            self._since_plain, self._since_draft = self._since_plain + 1, 0
        elif sum(step.counts) == size and seconds > 0:
            if not self._knows_plain(size):
                self._plain_seconds.clear()
                self._plain_size = size
            self._plain_seconds.append(seconds)
            self._balance = min(self._balance + _RISKED, _MOST_SAVED)
            self._since_plain, self._since_draft = 0, self._since_draft + 1

    def _knows_plain(self, size: int) -> bool:
        return bool(self._plain_seconds) and abs(size - self._plain_size) <= self._plain_size // 8


def _best_lengths(chances: dict[Sequence, list[float]], size: int, cost: float) -> dict[Sequence, int]:
    """For the most tokens a second. A draft token must yield more for its cost than the step does as a whole."""
    rate, lengths = 1.0, {}
    for _ in range(3):
        kept = {sequence: [p for p in own if p > cost * rate + _MARGIN] for sequence, own in chances.items()}
        lengths = {sequence: len(own) for sequence, own in kept.items() if own}
        rate = (size + sum(map(sum, kept.values()))) / (size + cost * sum(lengths.values()))
    return lengths
