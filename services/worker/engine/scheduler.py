"""Which tokens run next.

There are no prefill and decode phases. Each sequence catches up with its own tokens, oldest first, under one budget
for the step. When blocks run out, the youngest gives its own back and starts over later, from the prefix cache as
far as that goes. The oldest is never preempted, and the cache holds one sequence of any length, so all finish.
Priority comes before age in all of this, and a waiting sequence preempts those that are less urgent.

A pipeline has a step in flight for each stage. Its last stage samples and its first embeds, so a token goes round
through the host: a sequence sits out until its token is back, and the sequences are spread evenly over the steps.

This file is only that policy. `queues.py` moves sequences between waiting and running, `step_budget.py` cuts chunks
and drafts to size, `scheduled.py` writes them into the step, and `acceptance.py` takes in what the step sampled.
"""

import itertools

from ...common.units import ceil_div
from ..cache.manager import CacheManager
from ..cache.spec import BLOCK_SIZE
from .images import missing_images, run_across
from .queues import Queues
from .scheduled import Scheduled
from .sequence import Sequence
from .step import Step
from .step_budget import StepBudget

# How many prompt tokens one step admits. Cached tokens take none of its budget, but each is still hashed and copied.
_MOST_ADMITTED_TOKENS = 1 << 16
_GUIDE_TOKENS = 1 << 13  # What a guide counts for there. Its first mask cannot be put off, and may take milliseconds.


class Scheduler(Queues):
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
        super().__init__(cache, max_sequences, adapter_slots)
        # Where an image's tokens all see each other: the most that it may have. A step has room for so many more.
        self.whole_image_tokens = whole_image_tokens
        self.piped, self._stages = stages > 1, stages
        self._max_step_tokens, self._rows = max_step_tokens, rows or max_sequences
        self._attention_crossover, self._whole_prompts = attention_crossover, whole_prompts

    @property
    def has_room_for_drafts(self) -> bool:
        """Sequences that wait come first. A draft empties a pipeline, which only a lone sequence does anyway."""
        limit = min(self._rows, self._max_step_tokens, 2 if self.piped else self._rows)
        return 0 < len(self.running) < limit and not (self.isolated or (self.waiting and self._free_slots))

    def prompt_steps(self) -> dict[Sequence, int]:
        """For each sequence that is partway through its prefill: how far it is, in full steps."""
        fed = (
            each for each in self.running if not each.decode_rows and each.computed + each.refed < len(each.tokens) - 1
        )
        return {each: each.computed // self._max_step_tokens for each in fed}

    def schedule(self, launches: int = 1) -> Scheduled | None:
        """Plan the first of up to `launches` steps, which the caller must launch. None: nothing can run yet."""
        scheduled = Scheduled(self.cache, self.piped)
        self.cache.begin_step()
        if self.adapters.waiting:
            for sequence in self.adapters.page_in(scheduled.step, self.running, self._withdraw):
                self.add(sequence)
        self._preempt_for_urgent()
        preemptions = self.preemptions
        budget = StepBudget(
            tokens=self._max_step_tokens,
            rows=self._rows - len(self.running),
            sequences=self._pipeline_share(launches) if self.piped else self.max_sequences,
            attention_crossover=self._attention_crossover,
            is_shared=self._long_step_delays_others(),
        )
        self._schedule_running(scheduled, budget)
        if self.waiting and preemptions == self.preemptions:
            self._schedule_waiting(scheduled, budget)
        if self.adapters.slots:
            scheduled.step.has_adapters = self.adapters.are_used_in(scheduled.step, self.running)
        return scheduled if scheduled.close() else None

    def _preempt_for_urgent(self) -> None:
        """Preempt less urgent sequences until the first that waits has a slot, a token of each step and its blocks."""
        while self.waiting and self.running and self.waiting[0].priority < self.running[-1].priority:
            has_place = self._free_slots and len(self.running) < self._max_step_tokens * self._stages
            if has_place and self.cache.can_admit(self.waiting[0]):
                return
            self.preempt()

    def _schedule_running(self, scheduled: Scheduled, budget: StepBudget) -> None:
        step, alone = scheduled.step, self.isolated
        # Preemption shortens the list from its end, which has not had its turn.
        for sequence in itertools.takewhile(alone.__contains__, self.running) if alone else self.running:
            if budget.tokens == 0:
                return
            if not sequence.decode_rows or sequence.draft:
                self._catch_up(sequence, scheduled, budget)
                continue
            position = sequence.computed  # The rest is the fast path of `_catch_up`, for one token to decode.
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
        draft = budget.take_draft(sequence, self.cache, later) if sequence.draft else []
        if self._grow(sequence, sequence.computed + count + len(draft) + ahead, step):
            scheduled.feed(sequence, count, draft)
            budget.tokens -= count + len(draft)

    def _schedule_waiting(self, scheduled: Scheduled, budget: StepBudget) -> None:
        step, admissible = scheduled.step, _MOST_ADMITTED_TOKENS
        if budget.kept:  # A long prompt left that only for the first.
            admissible, budget.work = 1, budget.kept
        restoring = None  # One sequence may be passed while the host tier brings its prefix back.
        while self.waiting and self._free_slots and admissible > 0 and budget.has_room_beside(len(step.slots)):
            sequence = self.waiting[0]
            if sequence.tokens_in_flight:  # Preempted with a step in flight, so some of its tokens are not known yet.
                break
            if sequence.images and missing_images(sequence, self.cache.cached_length(sequence)):
                self.adapters.release(sequence)
                self.waiting_for_images.append(self.waiting.popleft())
                continue
            needs_own_step = self._whole_prompts and step.slots and len(sequence.tokens) > budget.tokens
            is_held_back = self.isolated and sequence not in self.isolated
            if needs_own_step or is_held_back or (scheduled.is_overfull and sequence.features):
                break
            if self.cache.tier and not (is_restored := self.cache.restore(sequence, is_idle=not self.running)):
                if is_restored is None or restoring:
                    break
                restoring = self.waiting.popleft()
                continue
            if (blocks := self._admit(sequence)) is None:
                break
            scheduled.admit(sequence, blocks, whole_images=bool(self.whole_image_tokens))
            self._feed_first_chunk(sequence, scheduled, budget)
            admissible -= len(sequence.tokens) + len(sequence.sampling.logit_bias)
            admissible -= _GUIDE_TOKENS * bool(sequence.guide)
        if restoring:
            self.waiting.appendleft(restoring)

    def _feed_first_chunk(self, sequence: Sequence, scheduled: Scheduled, budget: StepBudget) -> None:
        count = min(len(sequence.tokens) - sequence.computed, self.cache.longest_chunk(sequence, len(self.running)))
        count = count if self._whole_prompts else budget.take_chunk(sequence.computed, count)
        budget.rows -= 1
        count = budget.take_scores(sequence, count)
        count, ahead = self._finish_image(sequence, count, len(self.running), scheduled, budget)
        # This cannot fail, since the chunk was cut to the blocks that are free.
        self._grow(sequence, sequence.computed + count + ahead, scheduled.step)
        scheduled.feed(sequence, count, [])
        budget.tokens -= count

    def _grow(self, sequence: Sequence, length: int, step: Step) -> bool:
        """Preempt until there are blocks for `length` tokens. False means that the sequence was itself preempted."""
        while (new_blocks := self.cache.grow(sequence, length)) is None:
            if self.preempt() is sequence:
                return False
        step.new_blocks += new_blocks
        return True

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

    def _pipeline_share(self, launches: int) -> int:
        """How many sequences a pipeline's next step takes."""
        live = min(self.max_sequences, len(self.running) + len(self.waiting))
        ready = live - sum(bool(sequence.tokens_in_flight) for sequence in self.running)
        return min(ceil_div(live, self._stages), ceil_div(ready, launches))

    def _long_step_delays_others(self) -> bool:
        return any(each.computed >= each.prompt_length or self._overtaking_tokens(each) for each in self.running)

    def _overtaking_tokens(self, long: Sequence, overtakers: int = 0) -> int:
        """What a prompt that could fill this step leaves for the first that waits, if that is short or more urgent."""
        if not (self.waiting and self._free_slots):
            return 0
        first, half = self.waiting[0], self._max_step_tokens // 2
        is_short = first.priority == long.priority and len(first.tokens) + overtakers <= half
        has_blocks = self.cache.groups.blocks_for(len(first.tokens)) <= self.cache.pool.available
        return min(len(first.tokens), half) if has_blocks and (is_short or first.priority < long.priority) else 0
