"""Takes a step's sampled tokens into their sequences: checks for the end, verifies drafts, and rolls back."""

from .queues import Queues
from .sequence import Sequence
from .step import FAILED_TOKEN


def accept_if_ordinary(sequence: Sequence, token: int) -> bool:
    """The fast path of `accept`, for one token that neither ends the sequence nor advances a guide."""
    if token < 0 or token in sequence.stop_ids or sequence.guide or len(sequence.tokens) + 1 >= sequence.max_length:
        return False
    sequence.tokens.append(token)
    sequence.tokens_in_flight -= 1
    return True


def accept(queues: Queues, sequence: Sequence, draft: list[int], sampled: list[int]) -> tuple[list[int], str]:
    """Take in what a step sampled for an unfinished sequence. Return its new tokens, and why it ended, if so."""
    sequence.tokens_in_flight -= 1
    tokens, reason, taken = sequence.tokens, "", 0
    if len(tokens) == sequence.max_length:  # It wants only its prompt's logprobs.
        queues.finish(sequence)
        return [], "length"
    for taken, token in enumerate(sampled, 1):
        if token == FAILED_TOKEN and draft:  # A wrong draft can spoil the rows before it, so a plain step decides.
            taken, sequence.failed_on_draft = taken - 1, True
            break
        if token == FAILED_TOKEN:
            queues.finish(sequence)
            return [], "error"
        tokens.append(token)
        stops = token in sequence.stop_ids or (sequence.guide and sequence.guide.advance([token]))
        reason = "stop" if stops else "length" if len(tokens) >= sequence.max_length else ""
        if reason or taken > len(draft) or token != draft[taken - 1]:
            break
    if draft:
        _roll_back(queues, sequence, taken)
    if reason:
        queues.finish(sequence)
    return sampled[:taken], reason


def retract(sequence: Sequence) -> None:
    """In place of `accept`: drop what a step sampled, as a wrong draft is. A later step feeds the last token again."""
    sequence.tokens_in_flight, sequence.drafting = sequence.tokens_in_flight - 1, False
    sequence.computed = min(sequence.computed, len(sequence.tokens) - 1)


def _roll_back(queues: Queues, sequence: Sequence, taken: int) -> None:
    """Forget the rejected part of a draft. The step that verified it gave the sequence `taken` tokens."""
    sequence.drafting, sequence.computed = False, min(sequence.computed, len(sequence.tokens) - 1)
    if sequence.table.state and taken:
        sequence.computed, sequence.refed = len(sequence.tokens) - taken, taken - 1
    elif sequence.table.state:  # Its state is past the token that must be fed again.
        queues.cache.distrust_state(sequence)
        queues.preempt(sequence)
