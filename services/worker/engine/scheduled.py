"""A step as the scheduler fills it: what the runner is sent, and what the engine needs to read the results."""

from ..cache.manager import CacheManager, NewBlocks
from .images import features_between, run_across, spans_of
from .sequence import Rows, Sequence
from .step import Admission, NewTokens, Step


class Scheduled:
    """The scheduler says which tokens run. This writes them into `step`, and notes in each sequence that they did."""

    __slots__ = ("_cache", "_lookahead", "_piped", "guided", "is_overfull", "refed", "retractable", "rows", "step")

    def __init__(self, cache: CacheManager, piped: bool) -> None:
        self.step = Step()
        self.rows: list[Rows] = []
        self.guided: list[Sequence] = []  # Those that sample, and need a new mask.
        self.retractable: set[Sequence] = set()  # Those of `guided` that are fed one token of their answer.
        self.refed = 0  # How many of its tokens are accepted draft tokens that are fed again.
        self.is_overfull = False  # It goes past its budget to finish an image, which it may do only once.
        # The rest of that image, if it is fed only for its keys and values.
        self._lookahead: tuple[Sequence, range] | None = None
        self._cache, self._piped = cache, piped

    def admit(self, sequence: Sequence, blocks: list[NewBlocks], whole_images: bool) -> None:
        """Send all of a sequence that has just been given its slot."""
        step, slot, images = self.step, sequence.slot, spans_of(sequence, whole_images)
        extras = images, sequence.pooling.second_segment if sequence.pooling else 0, sequence.adapter_slot
        step.admissions.append(Admission(slot, sequence.prompt_length, sequence.vocab_size, sequence.sampling, *extras))
        step.new_tokens.append(NewTokens(slot, 0, sequence.tokens.copy()))
        step.new_blocks += blocks
        sequence.sent = len(sequence.tokens)

    def feed(self, sequence: Sequence, count: int, draft: list[int]) -> None:
        """Add `count` of its tokens to the step, and then its draft. It must have the blocks for them."""
        step, start, end = self.step, sequence.computed, sequence.computed + count
        samples = 1 + len(draft) if end == len(sequence.tokens) + sequence.tokens_in_flight else 0
        scores = sequence.take_scores(end)
        self._send_inputs(sequence, end, draft)
        step.add(sequence.slot, start, count + len(draft), scores + samples)
        if self.is_overfull and (run := run_across(sequence, end)):
            self._lookahead = sequence, range(end, run.stop)
        if scores or samples:
            self.rows.append(Rows(sequence, scores, samples, draft))
        if sequence.table.state:
            step.new_blocks += self._cache.advance_state(sequence, end, bool(draft))
            self.refed += sequence.refed
        sequence.decode_rows, sequence.refed = None, 0
        if samples:
            self._await_sample(sequence, count, draft)
        sequence.computed = end + len(draft)
        self._cache.publish(sequence, sequence.computed - (sequence in self.retractable))

    def close(self) -> bool:
        """Add what comes after all sequences, such as the cache's copies. Return whether the step has any work."""
        step = self.step
        if self._lookahead:
            sequence, rest = self._lookahead
            step.features += features_between(sequence, rest.start, rest.stop, sum(step.counts))
            step.add(sequence.slot, rest.start, len(rest), 0)
        snapshots, step.copies = self._cache.end_step()
        step.new_blocks += snapshots
        return bool(step.slots or step.adapter_writes or step.copies)

    def _send_inputs(self, sequence: Sequence, end: int, draft: list[int]) -> None:
        """What the device lacks to run up to `end`: images' features, a pipeline's sampled tokens, and the draft."""
        step = self.step
        if sequence.features:
            step.features += features_between(sequence, sequence.computed, end, sum(step.counts))
            if end >= sequence.prompt_length:
                sequence.features = {}
        if self._piped and sequence.sent < len(sequence.tokens):
            step.new_tokens.append(NewTokens(sequence.slot, sequence.sent, sequence.tokens[sequence.sent :]))
            sequence.sent = len(sequence.tokens)
        if draft:
            sequence.drafting = True
            step.new_tokens.append(NewTokens(sequence.slot, end, draft))

    def _await_sample(self, sequence: Sequence, count: int, draft: list[int]) -> None:
        sequence.tokens_in_flight += 1
        if sequence.guide and not sequence.has_last_mask:
            self.step.masked = True
            self.guided.append(sequence)
            if count == 1 and sequence.computed >= sequence.prompt_length and not (draft or sequence.table.state):
                self.retractable.add(sequence)
        elif not (draft or self._piped):
            sequence.decode_rows = Rows(sequence, 0, 1, [])
