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

from ...common.requests.block_hashes import extend_hashes
from ...common.units import ceil_div
from .block_pool import BLOCK_SIZE, BlockPool
from .images import features_between, lacking
from .sequence import Rows, Sequence
from .step import FAILED_TOKEN, Admission, Run, Step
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


class Scheduler:
    def __init__(
        self,
        blocks: int,
        max_sequences: int,
        max_step_tokens: int,
        prefix_caching: bool = True,
        stages: int = 1,
        rows: int = 0,
        attention_parity: int = 0,
    ) -> None:
        self.pool = BlockPool(blocks)
        self.max_sequences = max_sequences
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # Most urgent first, then oldest.
        # Turned out of the line for want of an image's features. The caller takes them, and adds them again.
        self.lacking: list[Sequence] = []
        self.isolated: dict[Sequence, int] = {}  # With their own priorities. While there are any, no other is fed.
        self.preemptions = 0
        self._max_step_tokens = max_step_tokens
        self._rows = rows or max_sequences
        self._prefix_caching, self._attention_parity = prefix_caching, attention_parity
        self.piped, self._stages = stages > 1, stages
        self._free_slots = list(reversed(range(max_sequences)))

    @property
    def has_room_for_drafts(self) -> bool:
        """Sequences that wait come first. A draft empties a pipeline, which only a lone sequence does anyway."""
        limit = min(self._rows, self._max_step_tokens, 2 if self.piped else self._rows)
        return 0 < len(self.running) < limit and not (self.isolated or (self.waiting and self._free_slots))

    def add(self, sequence: Sequence) -> None:
        if self.waiting and sequence.priority < self.waiting[-1].priority:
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
        if sequence.slot < 0:
            self.waiting.remove(sequence)
        else:
            self.running.remove(sequence)
            self._evict(sequence)

    def schedule(self, launches: int = 1) -> Scheduled | None:
        """Plan the first of up to `launches` steps, which the caller must launch. None: nothing can run yet."""
        self._make_way()
        plan, preemptions = Scheduled(), self.preemptions
        budget = StepBudget(
            tokens=self._max_step_tokens,
            rows=self._rows - len(self.running),
            sequences=self._share(launches) if self.piped else self.max_sequences,
            attention_parity=self._attention_parity,
            is_shared=self._others_feel_a_long_step(),
        )
        self._schedule_running(plan, budget)
        if preemptions == self.preemptions:
            self._schedule_waiting(plan, budget)
        return plan if plan.step.slots else None

    @staticmethod
    def retract(sequence: Sequence) -> None:
        """In place of `accept`: drop what a step sampled, as a wrong draft is. A later one feeds the token again."""
        sequence.awaited, sequence.drafting = sequence.awaited - 1, False
        sequence.computed = min(sequence.computed, len(sequence.tokens) - 1)

    def prompt_steps(self) -> dict[Sequence, int]:
        """For each that is partly fed: how far it is, in full steps."""
        fed = (each for each in self.running if not each.steady and each.computed < len(each.tokens) - 1)
        return {each: each.computed // self._max_step_tokens for each in fed}

    def cached_length(self, sequence: Sequence) -> int:
        """The position that a sequence would start from now."""
        return len(self._cached_blocks(sequence)) * BLOCK_SIZE

    @staticmethod
    def accept_if_ordinary(sequence: Sequence, token: int) -> bool:
        """A short way for one sampled token, which is taken only if nothing else follows from it."""
        if token < 0 or token in sequence.stop_ids or sequence.guide or len(sequence.tokens) + 1 >= sequence.max_length:
            return False
        sequence.tokens.append(token)
        sequence.awaited -= 1
        return True

    def accept(self, sequence: Sequence, draft: list[int], sampled: list[int]) -> tuple[list[int], str]:
        """Take in what a step sampled for an unfinished sequence. Return its new tokens, and why it ended, if so."""
        sequence.awaited -= 1
        tokens, reason, taken = sequence.tokens, "", 0
        if len(tokens) == sequence.max_length:  # It wants only its prompt's logprobs.
            self.finish(sequence)
            return [], "length"
        for taken, token in enumerate(sampled, 1):
            if token == FAILED_TOKEN and draft:  # A wrong guess can spoil the rows before it, so a plain step decides.
                taken, sequence.failed_on_draft = taken - 1, True
                break
            if token == FAILED_TOKEN:
                self.finish(sequence)
                return [], "error"
            tokens.append(token)
            stops = token in sequence.stop_ids or (sequence.guide and sequence.guide.advance((token,)))
            reason = "stop" if stops else "length" if len(tokens) >= sequence.max_length else ""
            if reason or taken > len(draft) or token != draft[taken - 1]:
                break
        if draft:
            sequence.drafting = False
            sequence.computed = min(sequence.computed, len(tokens) - 1)  # Roll back the wrong guesses.
        if reason:
            self.finish(sequence)
        return sampled[:taken], reason

    def _schedule_running(self, plan: Scheduled, budget: StepBudget) -> None:
        step, alone = plan.step, self.isolated
        # Preemption shortens the list from its end, which has not had its turn.
        for sequence in itertools.takewhile(alone.__contains__, self.running) if alone else self.running:
            if budget.tokens == 0:
                return
            if not sequence.steady or sequence.draft:
                self._catch_up(sequence, plan, budget)
                continue
            position = sequence.computed  # Most of a step: `_catch_up` would come down to this for them.
            if position + 1 >= sequence.max_length:
                continue
            if position % BLOCK_SIZE == 0:
                self._publish(sequence)
                if not self._grow(sequence, position + 1, step):
                    continue
            step.add(sequence.slot, position, 1, 1)
            plan.rows.append(sequence.steady)
            sequence.computed = position + 1
            sequence.awaited += 1
            budget.tokens -= 1

    def _catch_up(self, sequence: Sequence, plan: Scheduled, budget: StepBudget) -> None:
        """Feed a running sequence what fits of the tokens that it has, and of its draft."""
        step, length = plan.step, len(sequence.tokens) + sequence.awaited
        if sequence.drafting or (sequence.awaited and length >= sequence.max_length):
            return
        if self.piped and (sequence.awaited or len(step.slots) == budget.sequences):
            return
        later = len(self.running) - len(step.slots) - 1  # Each may have a token to decode.
        if (count := length - sequence.computed) > 1:
            if not budget.work:
                return
            count = budget.take_chunk(sequence.computed, count, later, self._overtaking_tokens(sequence, later))
        count = budget.take_scores(sequence, count, spared=bool(budget.kept))
        if draft := sequence.draft:
            # It takes no token that another needs to decode, and no block that another holds.
            places = min(sequence.max_length - 1, (len(sequence.blocks) + self.pool.available) * BLOCK_SIZE)
            room = max(min(budget.tokens - later - 1, places - length, budget.rows), 0)
            draft, sequence.draft = draft[:room] if sequence.takes_drafts and not sequence.awaited else [], []
            budget.rows -= len(draft)
        if self._grow(sequence, sequence.computed + count + len(draft), step):
            self._feed(sequence, count, draft, plan)
            budget.tokens -= count + len(draft)

    def _schedule_waiting(self, plan: Scheduled, budget: StepBudget) -> None:
        step, admissible = plan.step, _MOST_ADMITTED_TOKENS
        if budget.kept:  # Only for the first.
            admissible, budget.work = 1, budget.kept
        while self.waiting and self._free_slots and admissible > 0 and budget.has_room_beside(len(step.slots)):
            sequence = self.waiting[0]
            if sequence.awaited:  # Preempted with a step in flight, so some of its tokens are not known yet.
                return
            if sequence.images and lacking(sequence, self.cached_length(sequence)):
                self.lacking.append(self.waiting.popleft())
                continue
            if (self.isolated and sequence not in self.isolated) or not self._admit(sequence, step):
                return
            count = budget.take_chunk(sequence.computed, len(sequence.tokens) - sequence.computed)
            budget.rows -= 1
            self._feed(sequence, count := budget.take_scores(sequence, count), [], plan)
            budget.tokens -= count
            admissible -= len(sequence.tokens) + len(sequence.sampling.logit_bias)
            admissible -= _GUIDE_TOKENS * bool(sequence.guide)

    def _share(self, launches: int) -> int:
        """How many sequences a pipeline's next step takes."""
        live = min(self.max_sequences, len(self.running) + len(self.waiting))
        ready = live - sum(bool(sequence.awaited) for sequence in self.running)
        return min(ceil_div(live, self._stages), ceil_div(ready, launches))

    def _others_feel_a_long_step(self) -> bool:
        return any(each.computed >= each.prompt_length or self._overtaking_tokens(each) for each in self.running)

    def _overtaking_tokens(self, long: Sequence, overtakers: int = 0) -> int:
        """What a prompt that could fill this step leaves for the first that waits, if that is short or more urgent."""
        if not (self.waiting and self._free_slots):
            return 0
        first, half = self.waiting[0], self._max_step_tokens // 2
        is_short = first.priority == long.priority and len(first.tokens) + overtakers <= half
        has_blocks = len(first.tokens) <= self.pool.available * BLOCK_SIZE
        return min(len(first.tokens), half) if has_blocks and (is_short or first.priority < long.priority) else 0

    def _make_way(self) -> None:
        """Preempt less urgent sequences until the first that waits has a slot, a token of each step and its blocks."""
        while self.waiting and self.running and self.waiting[0].priority < self.running[-1].priority:
            has_place = self._free_slots and len(self.running) < self._max_step_tokens * self._stages
            if has_place and self._find_room(self.waiting[0]) is not None:
                return
            self._preempt()

    def _cached_blocks(self, sequence: Sequence) -> list[int]:
        """Those of a sequence's longest cached prefix, short of the positions whose logits it needs."""
        if not self._prefix_caching:
            return []
        reusable = (sequence.first_scoring if sequence.unscored else len(sequence.tokens) - 1) // BLOCK_SIZE
        _hash_blocks(sequence, reusable)
        return self.pool.match(sequence.block_hashes[:reusable])

    def _find_room(self, sequence: Sequence) -> list[int] | None:
        """The cached blocks that a waiting sequence would start from. None: there are too few for its other tokens."""
        cached = self._cached_blocks(sequence)
        fresh = ceil_div(len(sequence.tokens), BLOCK_SIZE) - len(cached)
        return cached if fresh + self.pool.count_idle(cached) <= self.pool.available else None

    def _admit(self, sequence: Sequence, step: Step) -> bool:
        """Start a waiting sequence, if there are blocks for all the tokens that it has."""
        if (cached := self._find_room(sequence)) is None:
            return False
        tokens = sequence.tokens
        fresh = ceil_div(len(tokens), BLOCK_SIZE) - len(cached)
        self.pool.share(cached)
        sequence.blocks = cached + [self.pool.allocate() for _ in range(fresh)]
        sequence.published, sequence.computed = len(cached), len(cached) * BLOCK_SIZE
        if sequence.cached_tokens is None:
            sequence.cached_tokens = min(sequence.computed, sequence.prompt_length)
        sequence.slot = slot = self._free_slots.pop()
        bisect.insort(self.running, self.waiting.popleft(), key=_PRIORITY)
        step.admissions.append(Admission(slot, sequence.prompt_length, sequence.vocab_size, sequence.sampling))
        step.new_tokens.append(Run(slot, 0, tokens.copy()))
        sequence.sent = len(tokens)
        step.new_blocks.append(Run(slot, 0, sequence.blocks.copy()))
        return True

    def _grow(self, sequence: Sequence, length: int, step: Step) -> bool:
        """Find blocks for `length` tokens. False means that the sequence was itself preempted."""
        blocks = sequence.blocks
        if len(blocks) * BLOCK_SIZE >= length:
            return True
        missing = ceil_div(length, BLOCK_SIZE) - len(blocks)
        while self.pool.available < missing:
            if self._preempt() is sequence:
                return False
        fresh = [self.pool.allocate() for _ in range(missing)]
        step.new_blocks.append(Run(sequence.slot, len(blocks), fresh))
        blocks += fresh
        return True

    def _preempt(self) -> Sequence:
        last = self.running.pop()
        self._evict(last)
        bisect.insort_left(self.waiting, last, key=_PRIORITY)
        self.preemptions += 1
        return last

    def _feed(self, sequence: Sequence, count: int, draft: list[int], plan: Scheduled) -> None:
        step, start = plan.step, sequence.computed
        samples = 1 + len(draft) if start + count == len(sequence.tokens) + sequence.awaited else 0
        scores = 0
        if sequence.unscored:
            scores = max(min(start + count, sequence.prompt_length - 1) - sequence.first_scoring, 0)
            sequence.unscored -= scores
        if sequence.features:
            step.features += features_between(sequence, start, start + count, sum(step.counts))
            if start + count >= sequence.prompt_length:
                sequence.features = {}
        if self.piped and sequence.sent < len(sequence.tokens):
            step.new_tokens.append(Run(sequence.slot, sequence.sent, sequence.tokens[sequence.sent :]))
            sequence.sent = len(sequence.tokens)
        step.add(sequence.slot, start, count + len(draft), scores + samples)
        if scores or samples:
            plan.rows.append(Rows(sequence, scores, samples, draft))
        sequence.steady = None
        if samples:
            sequence.awaited += 1
            if sequence.guide and not sequence.has_last_mask:
                step.masked = True
                plan.guided.append(sequence)
                if count == 1 and start >= sequence.prompt_length:
                    plan.retractable.add(sequence)
            elif not (draft or self.piped):
                sequence.steady = Rows(sequence, 0, 1, [])
        if draft:
            sequence.drafting = True
            step.new_tokens.append(Run(sequence.slot, start + count, draft))
        sequence.computed = start + count + len(draft)
        if (sequence.computed - (sequence in plan.retractable)) // BLOCK_SIZE > sequence.published:
            self._publish(sequence)

    def _publish(self, sequence: Sequence) -> None:
        """Offer the full blocks of known tokens. Each layer writes before it reads, so this step may share them."""
        if self._prefix_caching:
            full = min(sequence.computed, len(sequence.tokens)) // BLOCK_SIZE
            _hash_blocks(sequence, full)
            for index in range(sequence.published, full):
                self.pool.publish(sequence.blocks[index], sequence.block_hashes[index])
            sequence.published = full

    def _evict(self, sequence: Sequence) -> None:
        self._publish(sequence)
        self.pool.release(sequence.blocks)
        self._free_slots.append(sequence.slot)
        sequence.slot, sequence.blocks, sequence.computed, sequence.published, sequence.draft = -1, [], 0, 0, []
        sequence.has_last_mask, sequence.steady = False, None


def _hash_blocks(sequence: Sequence, blocks: int) -> None:
    extend_hashes(sequence.block_hashes, sequence.tokens, blocks, BLOCK_SIZE, sequence.cache_salt, sequence.images)
