"""Which tokens run next.

There are no prefill and decode phases. Each sequence catches up with its own tokens, oldest first, under one budget
for the step. When blocks run out, the youngest gives its own back and starts over later, from the prefix cache as
far as that goes. The oldest is never preempted, and the cache holds one sequence of any length, so all finish.
Priority comes before age in all of this, and a waiting sequence preempts those that are less urgent.

A pipeline has a step in flight for each stage. Its last stage samples and its first embeds, so a token goes round
through the host: a sequence sits out until its token is back, and the sequences are spread evenly over the steps.
"""

import bisect
import itertools
from collections import deque
from dataclasses import dataclass, field
from operator import attrgetter

from ...common.units import ceil_div
from ..cache.manager import CacheManager
from ..cache.spec import BLOCK_SIZE
from .adapter_line import AdapterLine
from .images import features_between, missing_images, run_across, spans_of
from .sequence import Rows, Sequence
from .step import FAILED_TOKEN, Admission, NewTokens, Step
from .step_budget import StepBudget

_PRIORITY = attrgetter("priority")
# In a step. Those that are cached take none of its budget, but each is hashed and copied.
_MOST_ADMITTED_TOKENS = 1 << 16
_GUIDE_TOKENS = 1 << 13  # What a guide counts for there. Its first token cannot be put off, and may take milliseconds.
_BEFORE_ALL = -(1 << 63)


@dataclass(slots=True)
class Scheduled:
    step: Step = field(default_factory=Step)
    rows: list[Rows] = field(default_factory=list)
    guided: list[Sequence] = field(default_factory=list)  # Those that sample, and need a new mask.
    retractable: set[Sequence] = field(default_factory=set)  # Those of `guided` that are fed one token of their answer.
    refed: int = 0  # How many of its tokens are accepted draft tokens that are fed again.
    is_overfull: bool = False  # It goes past its budget to finish an image, which it may do only once.
    # The rest of that image, if it is fed only for its keys and values.
    lookahead: tuple[Sequence, range] | None = None
    restoring: Sequence | None = None  # The first in line, which others may pass while the host tier works for it.


class Scheduler:
    def __init__(
        self,
        cache: CacheManager,
        max_sequences: int,
        max_step_tokens: int,
        stages: int = 1,
        rows: int = 0,
        attention_crossover: int = 0,
        whole_image_tokens: int = 0,
        whole_prompts: bool = False,
        adapter_slots: int = 0,
    ) -> None:
        """With `whole_prompts`, none is cut into chunks, and one that is over a step's budget gets a step to itself."""
        self.cache, self.adapters, self._whole_prompts = cache, AdapterLine(adapter_slots), whole_prompts
        self.max_sequences = max_sequences
        # Where an image's tokens all see each other: the most that it may have. A step has room for so many more.
        self.whole_image_tokens = whole_image_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # Most urgent first, then oldest.
        # Turned out of the line for want of an image's features. The caller takes them, and adds them again.
        self.waiting_for_images: list[Sequence] = []
        self.isolated: dict[Sequence, int] = {}  # With their own priorities. While there are any, no other is fed.
        self.preemptions = 0
        self._max_step_tokens = max_step_tokens
        self._rows = rows or max_sequences
        self._attention_crossover = attention_crossover
        self.piped, self._stages = stages > 1, stages
        self._free_slots = list(reversed(range(max_sequences)))

    @property
    def has_room_for_drafts(self) -> bool:
        """Sequences that wait come first. A draft empties a pipeline, which only a lone sequence does anyway."""
        limit = min(self._rows, self._max_step_tokens, 2 if self.piped else self._rows)
        return 0 < len(self.running) < limit and not (self.isolated or (self.waiting and self._free_slots))

    def add(self, sequence: Sequence) -> None:
        if sequence.adapter and sequence.adapter_slot < 0:
            self.adapters.add(sequence)
        elif self.waiting and sequence.priority < self.waiting[-1].priority:
            bisect.insort(self.waiting, sequence, key=_PRIORITY)
        else:
            self.waiting.append(sequence)

    def isolate(self, sequence: Sequence) -> None:
        """Add a sequence. Until it finishes or `end_isolation` is called, those that are not isolated stand still."""
        self.isolated[sequence], sequence.priority = sequence.priority, _BEFORE_ALL
        self.add(sequence)

    def end_isolation(self, sequence: Sequence) -> None:
        sequence.priority = self.isolated.pop(sequence)
        self.running.sort(key=_PRIORITY)
        self.waiting = deque(sorted(self.waiting, key=_PRIORITY))

    def finish(self, sequence: Sequence) -> None:
        """End a sequence and free what it holds. Steps run in order, so one in flight harms no later owner."""
        sequence.finished = True
        self.isolated.pop(sequence, None)
        self.adapters.release(sequence)
        if sequence.slot >= 0:
            self.running.remove(sequence)
            self._evict(sequence)
        else:
            (self.adapters.waiting if sequence in self.adapters.waiting else self.waiting).remove(sequence)

    def schedule(self, launches: int = 1) -> Scheduled | None:
        """Plan the first of up to `launches` steps, which the caller must launch. None: nothing can run yet."""
        scheduled = Scheduled()
        self.cache.begin_step()
        if self.adapters.waiting:
            self._page_adapters(scheduled.step)
        self._make_way()
        preemptions = self.preemptions
        budget = StepBudget(
            tokens=self._max_step_tokens,
            rows=self._rows - len(self.running),
            sequences=self._share(launches) if self.piped else self.max_sequences,
            attention_crossover=self._attention_crossover,
            is_shared=self._others_feel_a_long_step(),
        )
        self._schedule_running(scheduled, budget)
        if preemptions == self.preemptions:
            self._schedule_waiting(scheduled, budget)
        if scheduled.restoring:
            self.waiting.appendleft(scheduled.restoring)
        if scheduled.lookahead:
            step, (sequence, rest) = scheduled.step, scheduled.lookahead
            step.features += features_between(sequence, rest.start, rest.stop, sum(step.counts))
            step.add(sequence.slot, rest.start, len(rest), 0)
        snapshots, scheduled.step.copies = self.cache.end_step()
        scheduled.step.new_blocks += snapshots
        if self.adapters.slots:
            adapted = {each.slot for each in self.running if each.adapter}
            scheduled.step.has_adapters = not adapted.isdisjoint(scheduled.step.slots)
        return scheduled if scheduled.step.slots or scheduled.step.adapter_writes or scheduled.step.copies else None

    @staticmethod
    def retract(sequence: Sequence) -> None:
        """In place of `accept`: drop what a step sampled, as a wrong draft is. A later one feeds the token again."""
        sequence.tokens_in_flight, sequence.drafting = sequence.tokens_in_flight - 1, False
        sequence.computed = min(sequence.computed, len(sequence.tokens) - 1)

    def prompt_steps(self) -> dict[Sequence, int]:
        """For each that is partly fed: how far it is, in full steps."""
        fed = (
            each for each in self.running if not each.decode_rows and each.computed + each.refed < len(each.tokens) - 1
        )
        return {each: each.computed // self._max_step_tokens for each in fed}

    @staticmethod
    def accept_if_ordinary(sequence: Sequence, token: int) -> bool:
        """A short way for one sampled token, which is taken only if nothing else follows from it."""
        if token < 0 or token in sequence.stop_ids or sequence.guide or len(sequence.tokens) + 1 >= sequence.max_length:
            return False
        sequence.tokens.append(token)
        sequence.tokens_in_flight -= 1
        return True

    def accept(self, sequence: Sequence, draft: list[int], sampled: list[int]) -> tuple[list[int], str]:
        """Take in what a step sampled for an unfinished sequence. Return its new tokens, and why it ended, if so."""
        sequence.tokens_in_flight -= 1
        tokens, reason, taken = sequence.tokens, "", 0
        if len(tokens) == sequence.max_length:  # It wants only its prompt's logprobs.
            self.finish(sequence)
            return [], "length"
        for taken, token in enumerate(sampled, 1):
            if token == FAILED_TOKEN and draft:  # A wrong draft can spoil the rows before it, so a plain step decides.
                taken, sequence.failed_on_draft = taken - 1, True
                break
            if token == FAILED_TOKEN:
                self.finish(sequence)
                return [], "error"
            tokens.append(token)
            stops = token in sequence.stop_ids or (sequence.guide and sequence.guide.advance([token]))
            reason = "stop" if stops else "length" if len(tokens) >= sequence.max_length else ""
            if reason or taken > len(draft) or token != draft[taken - 1]:
                break
        if draft:
            self._roll_back(sequence, taken)
        if reason:
            self.finish(sequence)
        return sampled[:taken], reason

    def _roll_back(self, sequence: Sequence, taken: int) -> None:
        """A step has verified its draft, and given it so many tokens."""
        sequence.drafting, sequence.computed = False, min(sequence.computed, len(sequence.tokens) - 1)
        if sequence.table.state and taken:
            sequence.computed, sequence.refed = len(sequence.tokens) - taken, taken - 1
        elif sequence.table.state:  # Its state is past the token that must be fed again.
            self.cache.distrust_state(sequence)
            self._preempt(sequence)

    def _page_adapters(self, step: Step) -> None:
        self.adapters.claim_slots(self._withdraw)
        step.adapter_writes = self.adapters.slots.take_writes(is_idle=not self.running)
        for sequence in self.adapters.take_ready():
            self.add(sequence)

    def _withdraw(self, sequence: Sequence) -> None:
        if sequence.slot >= 0:
            self._preempt(sequence)
        self.waiting.remove(sequence)

    def _schedule_running(self, scheduled: Scheduled, budget: StepBudget) -> None:
        step, alone = scheduled.step, self.isolated
        # Preemption shortens the list from its end, which has not had its turn.
        for sequence in itertools.takewhile(alone.__contains__, self.running) if alone else self.running:
            if budget.tokens == 0:
                return
            if not sequence.decode_rows or sequence.draft:
                self._catch_up(sequence, scheduled, budget)
                continue
            position = sequence.computed  # Most of a step: `_catch_up` would come down to this for them.
            if position + 1 >= sequence.max_length:
                continue
            if position % BLOCK_SIZE == 0:
                self.cache.publish(sequence, position)
                if not self._grow(sequence, position + 1, step):
                    continue
                if sequence.table.state:
                    self.cache.advance_state(sequence, position + 1)
            step.slots.append(sequence.slot)  # `step.add`, without the call, which would be a tenth of this loop.
            step.starts.append(position)
            step.counts.append(1)
            step.samples.append(1)
            scheduled.rows.append(sequence.decode_rows)
            sequence.computed = position + 1
            sequence.tokens_in_flight += 1
            budget.tokens -= 1

    def _catch_up(self, sequence: Sequence, scheduled: Scheduled, budget: StepBudget) -> None:
        """Feed a running sequence what fits of the tokens that it has, and of its draft."""
        step, length = scheduled.step, len(sequence.tokens) + sequence.tokens_in_flight
        if sequence.drafting or (sequence.tokens_in_flight and length >= sequence.max_length):
            return
        if self.piped and (sequence.tokens_in_flight or len(step.slots) == budget.sequences):
            return
        later = len(self.running) - len(step.slots) - 1  # Each may have a token to decode.
        if (count := length - sequence.computed) > 1 and not (sequence.refed and count + later <= budget.tokens):
            sequence.refed = 0
            if not budget.work or (scheduled.is_overfull and sequence.features):
                return
            count = min(count, self.cache.longest_chunk(sequence, later))
            count = budget.take_chunk(sequence.computed, count, later, self._overtaking_tokens(sequence, later))
        count = budget.take_scores(sequence, count, spared=bool(budget.kept))
        count, ahead = self._finish_image(sequence, count, later, scheduled, budget)
        draft = self._take_draft(sequence, budget, later) if sequence.draft else []
        if self._grow(sequence, sequence.computed + count + len(draft) + ahead, step):
            self._feed(sequence, count, draft, scheduled)
            budget.tokens -= count + len(draft)

    def _finish_image(
        self, sequence: Sequence, count: int, later: int, scheduled: Scheduled, budget: StepBudget
    ) -> tuple[int, int]:
        """Keep a chunk from ending within an image that is seen whole. Return its new size, and its lookahead's.

        A step may lack the rows to score a whole image. The rest is then fed as a lookahead, and again by later steps.
        """
        start = sequence.computed
        if not (self.whole_image_tokens and sequence.features and (run := run_across(sequence, start + count))):
            return count, 0
        if run.stop - start > self.cache.longest_chunk(sequence, later):
            return run.start - start, 0
        scheduled.is_overfull, rest = True, range(start + count, run.stop)
        if sequence.unscored:
            return count, len(rest)
        budget.tokens += len(rest)
        return count + len(rest), 0

    def _take_draft(self, sequence: Sequence, budget: StepBudget, later: int) -> list[int]:
        """As much of it as fits without a token that a `later` sequence needs to decode, or a block that one holds."""
        draft, sequence.draft = sequence.draft, []
        if sequence.tokens_in_flight or not sequence.takes_drafts:
            return []
        positions = min(sequence.max_length - 1, self.cache.reach(sequence)) - len(sequence.tokens)
        draft = draft[: max(min(budget.tokens - later - 1 - sequence.refed, positions, budget.rows), 0)]
        budget.rows -= len(draft)
        return draft

    def _schedule_waiting(self, scheduled: Scheduled, budget: StepBudget) -> None:
        step, admissible = scheduled.step, _MOST_ADMITTED_TOKENS
        if budget.kept:  # Only for the first.
            admissible, budget.work = 1, budget.kept
        while self.waiting and self._free_slots and admissible > 0 and budget.has_room_beside(len(step.slots)):
            sequence = self.waiting[0]
            if sequence.tokens_in_flight:  # Preempted with a step in flight, so some of its tokens are not known yet.
                return
            if sequence.images and missing_images(sequence, self.cache.cached_length(sequence)):
                self.adapters.release(sequence)
                self.waiting_for_images.append(self.waiting.popleft())
                continue
            if self._whole_prompts and step.slots and len(sequence.tokens) > budget.tokens:
                return
            if scheduled.is_overfull and sequence.features:
                return
            if self.isolated and sequence not in self.isolated:
                return
            if self.cache.tier and not (is_restored := self.cache.restore(sequence, is_idle=not self.running)):
                if is_restored is None or scheduled.restoring:
                    return
                scheduled.restoring = self.waiting.popleft()
                continue
            if not self._admit(sequence, step):
                return
            self._feed_first_chunk(sequence, scheduled, budget)
            admissible -= len(sequence.tokens) + len(sequence.sampling.logit_bias)
            admissible -= _GUIDE_TOKENS * bool(sequence.guide)

    def _feed_first_chunk(self, sequence: Sequence, scheduled: Scheduled, budget: StepBudget) -> None:
        count = min(len(sequence.tokens) - sequence.computed, self.cache.longest_chunk(sequence, len(self.running)))
        count = count if self._whole_prompts else budget.take_chunk(sequence.computed, count)
        budget.rows -= 1
        count = budget.take_scores(sequence, count)
        count, ahead = self._finish_image(sequence, count, len(self.running), scheduled, budget)
        # The chunk was cut to the blocks that are free.
        self._grow(sequence, sequence.computed + count + ahead, scheduled.step)
        self._feed(sequence, count, [], scheduled)
        budget.tokens -= count

    def _share(self, launches: int) -> int:
        """How many sequences a pipeline's next step takes."""
        live = min(self.max_sequences, len(self.running) + len(self.waiting))
        ready = live - sum(bool(sequence.tokens_in_flight) for sequence in self.running)
        return min(ceil_div(live, self._stages), ceil_div(ready, launches))

    def _others_feel_a_long_step(self) -> bool:
        return any(each.computed >= each.prompt_length or self._overtaking_tokens(each) for each in self.running)

    def _overtaking_tokens(self, long: Sequence, overtakers: int = 0) -> int:
        """What a prompt that could fill this step leaves for the first that waits, if that is short or more urgent."""
        if not (self.waiting and self._free_slots):
            return 0
        first, half = self.waiting[0], self._max_step_tokens // 2
        is_short = first.priority == long.priority and len(first.tokens) + overtakers <= half
        has_blocks = self.cache.groups.blocks_for(len(first.tokens)) <= self.cache.pool.available
        return min(len(first.tokens), half) if has_blocks and (is_short or first.priority < long.priority) else 0

    def _make_way(self) -> None:
        """Preempt less urgent sequences until the first that waits has a slot, a token of each step and its blocks."""
        while self.waiting and self.running and self.waiting[0].priority < self.running[-1].priority:
            has_place = self._free_slots and len(self.running) < self._max_step_tokens * self._stages
            if has_place and self.cache.can_admit(self.waiting[0]):
                return
            self._preempt()

    def _admit(self, sequence: Sequence, step: Step) -> bool:
        """Start the first waiting sequence, if the cache has room for it."""
        if (new_blocks := self.cache.admit(sequence, slot := self._free_slots[-1])) is None:
            return False
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
        sequence.slot, sequence.sent = self._free_slots.pop(), len(sequence.tokens)
        bisect.insort(self.running, self.waiting.popleft(), key=_PRIORITY)
        images = spans_of(sequence, bool(self.whole_image_tokens))
        extras = images, sequence.pooling.second_segment if sequence.pooling else 0, sequence.adapter_slot
        step.admissions.append(Admission(slot, sequence.prompt_length, sequence.vocab_size, sequence.sampling, *extras))
        step.new_tokens.append(NewTokens(slot, 0, sequence.tokens.copy()))
        step.new_blocks += new_blocks
        return True

    def _grow(self, sequence: Sequence, length: int, step: Step) -> bool:
        """Preempt until there are blocks for `length` tokens. False means that the sequence was itself preempted."""
        while (new_blocks := self.cache.grow(sequence, length)) is None:
            if self._preempt() is sequence:
                return False
        step.new_blocks += new_blocks
        return True

    def _preempt(self, sequence: Sequence | None = None) -> Sequence:
        last = self.running.pop(self.running.index(sequence) if sequence else -1)
        self._evict(last)
        bisect.insort_left(self.waiting, last, key=_PRIORITY)
        self.preemptions += 1
        return last

    def _feed(self, sequence: Sequence, count: int, draft: list[int], scheduled: Scheduled) -> None:
        """Add `count` of its tokens to the step, and then its draft."""
        step, start, end = scheduled.step, sequence.computed, sequence.computed + count
        samples = 1 + len(draft) if end == len(sequence.tokens) + sequence.tokens_in_flight else 0
        scores = sequence.take_scores(end)
        self._send_inputs(sequence, end, draft, step)
        step.add(sequence.slot, start, count + len(draft), scores + samples)
        if scheduled.is_overfull and (run := run_across(sequence, end)):
            scheduled.lookahead = sequence, range(end, run.stop)
        if scores or samples:
            scheduled.rows.append(Rows(sequence, scores, samples, draft))
        if sequence.table.state:
            step.new_blocks += self.cache.advance_state(sequence, end, bool(draft))
            scheduled.refed += sequence.refed
        sequence.decode_rows, sequence.refed = None, 0
        if samples:
            self._await_sample(sequence, count, draft, scheduled)
        sequence.computed = end + len(draft)
        self.cache.publish(sequence, sequence.computed - (sequence in scheduled.retractable))

    def _send_inputs(self, sequence: Sequence, end: int, draft: list[int], step: Step) -> None:
        """What the device lacks to run up to `end`: images' features, a pipeline's sampled tokens, and the draft."""
        if sequence.features:
            step.features += features_between(sequence, sequence.computed, end, sum(step.counts))
            if end >= sequence.prompt_length:
                sequence.features = {}
        if self.piped and sequence.sent < len(sequence.tokens):
            step.new_tokens.append(NewTokens(sequence.slot, sequence.sent, sequence.tokens[sequence.sent :]))
            sequence.sent = len(sequence.tokens)
        if draft:
            sequence.drafting = True
            step.new_tokens.append(NewTokens(sequence.slot, end, draft))

    def _await_sample(self, sequence: Sequence, count: int, draft: list[int], scheduled: Scheduled) -> None:
        sequence.tokens_in_flight += 1
        if sequence.guide and not sequence.has_last_mask:
            scheduled.step.masked = True
            scheduled.guided.append(sequence)
            if count == 1 and sequence.computed >= sequence.prompt_length and not (draft or sequence.table.state):
                scheduled.retractable.add(sequence)
        elif not (draft or self.piped):
            sequence.decode_rows = Rows(sequence, 0, 1, [])

    def _evict(self, sequence: Sequence) -> None:
        self.cache.release(sequence)
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.draft, sequence.has_last_mask, sequence.decode_rows = -1, [], False, None
        sequence.refed = 0
