"""Made-up steps, to try a model on before any request: one that takes every path, and the largest there can be."""

from typing import NamedTuple

from ....common.requests.limits import DEFAULT_MAX_LOGPROBS
from ....common.units import ceil_div
from ....protocol.common_pb2 import Sampling
from ...cache.manager import NewBlocks
from ...cache.spec import BLOCK_SIZE
from ...cache.states import BLOCK_LISTS
from ...engine.step import Admission, NewTokens, Step
from ..interface import StepLimits
from ..slot_table import SlotLayout
from .programs import SEGMENT, SPAN

STATES = 4  # These steps take a layout with one block to a state, and use so many. Only the largest shares them.


class WarmUpStep(NamedTuple):
    step: Step
    limits: StepLimits
    blocks: int


def varied_step(layout: SlotLayout, has_adapters: bool = False) -> WarmUpStep:
    """A chunk of a prompt across two segments, a long context and a new sequence, sampled three ways, and a score.

    A pooling model gets whole prompts instead. With adapters, all but the second sequence have the first one.
    """
    last, pools = layout.max_model_len - 1, bool(layout.pooled_width)
    ends = [min(end, last) for end in ((70, 5, 1, 1) if pools else (SEGMENT + 45, SPAN + SEGMENT + 19, 1, 1))]
    counts = ends if pools else [min(count, end) for count, end in zip((70, 1, 1, 1), ends, strict=True)]
    alternatives = min(DEFAULT_MAX_LOGPROBS, layout.max_logprobs)
    samplings = [
        Sampling(temperature=0.8, seed=1, top_k=50, top_p=0.9, min_p=0.01),
        Sampling(temperature=0, repetition_penalty=1.3, frequency_penalty=0.5, logit_bias={0: 2.0}),
        Sampling(seed=2, allowed_token_ids=range(0, layout.vocab_size, 3)),
        Sampling(prompt_logprobs=alternatives),
    ]
    step, blocks = Step(), 0
    for slot, (end, count, sampling) in enumerate(zip(ends, counts, samplings, strict=True)):
        sampling.logprobs = alternatives
        first, blocks = blocks, blocks + ceil_div(end, BLOCK_SIZE)
        _add(step, layout, slot, end, count, sampling, list(reversed(range(first, blocks))))
        if has_adapters and slot != 1:
            step.has_adapters, step.admissions[-1] = True, step.admissions[-1]._replace(adapter_slot=0)
    return WarmUpStep(step, StepLimits(len(ends), sum(counts), layout), blocks)


def largest_step(limits: StepLimits, longest_context: bool) -> WarmUpStep:
    """As many tokens and sampled rows as the limits allow. All share one block: only their memory matters."""
    layout, sequences = limits.layout, min(limits.sequences, limits.tokens)
    step, last = Step(has_adapters=limits.has_adapters), layout.max_model_len - 1
    spare = limits.tokens - sequences
    for slot in range(sequences):
        count = 1 + min(spare, last - 1)
        spare -= count - 1
        end = last if longest_context and slot == 0 and not layout.pooled_width else count
        _add(step, layout, slot, end, count, Sampling(temperature=0), [0] * ceil_div(end, BLOCK_SIZE))
    return WarmUpStep(step, limits, 1)


def _add(
    step: Step, layout: SlotLayout, slot: int, end: int, count: int, sampling: Sampling, blocks: list[int]
) -> None:
    prompt_length = end if layout.pooled_width else end + 1 if sampling.HasField("prompt_logprobs") else end // 2
    step.admissions.append(Admission(slot, prompt_length, layout.vocab_size, sampling, second_segment=end // 2))
    step.new_tokens.append(NewTokens(slot, 0, [(slot + 7919 * index) % layout.vocab_size for index in range(end)]))
    step.new_blocks.append(NewBlocks(slot, 0, blocks))
    if layout.state_blocks:  # Its own state is its source too, and it takes no snapshot.
        step.new_blocks.append(NewBlocks(slot, 0, [0] * BLOCK_LISTS + [slot % STATES] * 3, layout.cache_groups))
    step.add(slot, end - count, count, 1)
