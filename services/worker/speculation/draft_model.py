"""Drafts from a smaller model. It samples with the request's own settings and noise, so it agrees at any temperature.

Its cache has a block for each of the main cache's, and a sequence has the same slot and block numbers in both. It is
fed only when it is asked for a draft, so it costs nothing while drafting does not pay.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

from ...protocol.common_pb2 import Sampling
from ..cache.manager import NewBlocks
from ..cache.spec import BLOCK_SIZE
from ..engine.sequence import Sequence
from ..engine.step import Admission, NewTokens, Runner, Step, StepResult
from .speculator import Drafter, Mean

_NEAR = 8  # If it is only so many tokens behind, they are fed with the first draft token.


@dataclass(slots=True)
class DraftState:
    """What the draft model has of a running sequence."""

    blocks: list[int]  # The sequence's own list, which preemption replaces.
    computed: int  # Positions in the cache, before any draft tokens.
    drafted: list[int] = field(default_factory=list)  # Those that are in the cache after them.
    sent_tokens: int = 0
    sent_blocks: int = 0
    named: int = 0  # How many of its blocks are in `_contents`.
    catching_up: bool = False


class DraftModel(Drafter):
    def __init__(self, runner: Runner, most_tokens: int, step_tokens: int, max_length: int, vocab_size: int) -> None:
        self._runner, self._most_tokens, self._step_tokens = runner, most_tokens, step_tokens
        self._max_length, self._vocab_size = max_length, vocab_size
        self._states: dict[int, DraftState] = {}  # By slot.
        self._contents: dict[int, bytes] = {}  # The hash of each block that holds its tokens of a prefix here too.
        self._hits = Mean(0.8, 8, 200)

    def chances(self, sequence: Sequence, may_invest: bool) -> list[float]:
        if len(sequence.tokens) + self._most_tokens >= self._max_length:
            return []
        state = self._state_of(sequence)
        if not (may_invest or state.catching_up or len(sequence.tokens) - state.computed <= _NEAR):
            return []
        return [self._hits.value ** (1 + ahead) for ahead in range(self._most_tokens)]

    def learn(self, drafted: int, accepted: int) -> None:
        self._hits.add(accepted, min(accepted + 1, drafted))

    def catch_up(self, sequences: list[Sequence]) -> list[Sequence]:
        step, budget, ready = Step(), self._step_tokens, []
        for sequence in sequences:
            state = self._states[sequence.slot]
            if (behind := len(sequence.tokens) - state.computed) > _NEAR and budget:
                self._feed(step, sequence, count := min(behind - 1, budget), 0)
                behind, budget = behind - count, budget - count
                state.catching_up = behind > _NEAR
            if behind <= _NEAR:
                ready.append(sequence)
        if step.slots:
            self._launch(step)()
        return ready

    def draft(self, drafts: list[tuple[Sequence, list[int]]]) -> None:
        """The runner feeds itself what it samples, so every step is launched before any is read."""
        launched: list[tuple[Callable[[], StepResult], list[list[int]]]] = []
        step, owners = Step(), list[list[int]]()

        def launch() -> None:
            nonlocal step, owners
            launched.append((self._launch(step), owners))
            step, owners = Step(), []

        for sequence, draft in drafts:
            while behind := len(sequence.tokens) - self._states[sequence.slot].computed:
                if not (room := self._step_tokens - sum(step.counts)):
                    launch()
                    continue
                self._feed(step, sequence, min(behind, room), int(behind <= room))
            owners.append(draft)
        launch()
        for ahead in range(1, max(len(draft) for _, draft in drafts)):
            for sequence, draft in drafts:
                if ahead < len(draft):
                    step.add(sequence.slot, len(sequence.tokens) + ahead - 1, 1, 1)
                    owners.append(draft)
            launch()
        for _, draft in drafts:
            draft.clear()
        for wait, own in launched:
            for draft, token in zip(own, wait().tokens, strict=True):
                draft.append(max(token, 0))
        for sequence, draft in drafts:
            self._states[sequence.slot].drafted = draft[:-1]

    def _launch(self, step: Step) -> Callable[[], StepResult]:
        return self._runner.launch(step)

    def _state_of(self, sequence: Sequence) -> DraftState:
        state, tokens, (blocks,) = self._states.get(sequence.slot), sequence.tokens, sequence.table.blocks
        if state is None or state.blocks is not blocks:
            held, most = 0, min(sequence.table.published, (len(tokens) - 1) // BLOCK_SIZE)
            while held < most and self._contents.get(blocks[held]) == sequence.block_hashes[held]:
                held += 1
            state = self._states[sequence.slot] = DraftState(blocks, held * BLOCK_SIZE, named=held)
        for token in state.drafted:
            if state.computed + 1 >= len(tokens) or tokens[state.computed] != token:
                break
            state.computed += 1
        state.drafted = []
        return state

    def _admission(self, sequence: Sequence) -> Admission:
        """The served model may have tokens that this one lacks, and the kernels index memory with them."""
        sampling, size = Sampling(), min(sequence.vocab_size, self._vocab_size)
        sampling.CopyFrom(sequence.sampling)
        sampling.ClearField("logprobs")
        sampling.allowed_token_ids[:] = [token for token in sampling.allowed_token_ids if token < size]
        for token in [token for token in sampling.logit_bias if token >= size]:
            del sampling.logit_bias[token]
        return Admission(sequence.slot, sequence.prompt_length, size, sampling)

    def _feed(self, step: Step, sequence: Sequence, count: int, samples: int) -> None:
        slot, state = sequence.slot, self._states[sequence.slot]
        if not state.sent_tokens:
            step.admissions.append(self._admission(sequence))
        known = [token if token < self._vocab_size else 0 for token in sequence.tokens[state.sent_tokens :]]
        step.new_tokens.append(NewTokens(slot, state.sent_tokens, known))
        step.new_blocks.append(NewBlocks(slot, state.sent_blocks, state.blocks[state.sent_blocks :]))
        for block in state.blocks[max(state.sent_blocks, state.named) :]:
            self._contents.pop(block, None)
        step.add(slot, state.computed, count, samples)
        state.sent_tokens, state.sent_blocks = len(sequence.tokens), len(state.blocks)
        state.computed += count
        while state.named < min(sequence.table.published, state.computed // BLOCK_SIZE):
            self._contents[state.blocks[state.named]] = sequence.block_hashes[state.named]
            state.named += 1
