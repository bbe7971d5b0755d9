"""The table that holds each running sequence on the device: a row of int32 words for each slot.

A row has the sequence's sampling settings, a block table for each group of layers, the state table if the model has
recurrent layers, and its tokens. The sampler appends to the tokens itself, and the next step reads them from there, so
a step can be launched before the host has seen the last one's result. The kernels' `slot_table.h` mirrors the fixed
columns.
"""

import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...common.requests.limits import DEFAULT_MAX_LOGPROBS, MAX_LOGIT_BIASES
from ...common.units import ceil_div, round_up
from ..cache.spec import BLOCK_SIZE
from ..cache.states import BLOCK_LISTS
from ..engine.step import Admission, Step
from .step_arrays import TOP_IDS

Words: TypeAlias = Sequence[int] | NDArray[np.int32]

GREEDY_BELOW = 1e-5  # Lower temperatures count as 0, as in vLLM.


class SlotSettings(NamedTuple):
    seed: int
    prompt_length: int
    vocab_size: int
    top_k: int  # 0 keeps all.
    logprobs: int  # -1 when none are wanted.
    biases: int  # How many of the bias columns are in use.
    masked: int  # 0, BY_SLOT or BY_ROW.
    temperature: float  # 0 is greedy.
    top_p: float
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    prompt_logprobs: int
    second_segment: int = 0
    adapter_slot: int = -1


_SETTINGS = struct.Struct("<Q6i6f3i4x")
MASKED = 1 + SlotSettings._fields.index("masked")  # The seed takes two words.
PROMPT_LENGTH, SECOND_SEGMENT, ADAPTER_SLOT = (
    1 + SlotSettings._fields.index(name) for name in ("prompt_length", "second_segment", "adapter_slot")
)
BIAS_IDS = _SETTINGS.size // 4
BIAS_VALUES = BIAS_IDS + MAX_LOGIT_BIASES
MASK = BIAS_VALUES + MAX_LOGIT_BIASES  # A bit for each token, set where it may be chosen.
# A second mask follows, which belongs to no slot: the table's nth row has that of a step's nth sampled row.
# A slot goes by those for one step only.
BY_SLOT, BY_ROW = 1, 2


def mask_of(tokens: Iterable[int], vocab_size: int) -> NDArray[np.int32]:
    ids, words = np.fromiter(tokens, np.uint32), np.zeros(ceil_div(vocab_size, 32), np.uint32)
    ids = ids[ids < vocab_size]
    np.bitwise_or.at(words, ids // 32, np.uint32(1) << ids % 32)
    return words.view(np.int32)


def read_settings(row: NDArray[np.int32]) -> SlotSettings:
    return SlotSettings(*_SETTINGS.unpack_from(row[:BIAS_IDS].tobytes()))


@dataclass(frozen=True)
class SlotLayout:
    """The columns that depend on the model, and the width of a sampled row's result."""

    vocab_size: int
    max_model_len: int
    max_logprobs: int = DEFAULT_MAX_LOGPROBS
    cache_groups: int = 1
    state_blocks: int = 0
    pooled_width: int = 0  # A pooling model samples nothing. Each result is so many floats instead.

    @cached_property
    def row_mask(self) -> int:
        return MASK + ceil_div(self.vocab_size, 32)

    @cached_property
    def blocks(self) -> int:
        return self.row_mask + ceil_div(self.vocab_size, 32)

    @cached_property
    def states(self) -> int:
        return self.blocks_of(self.cache_groups)

    @cached_property
    def tokens(self) -> int:
        return self.states + (self.state_blocks and BLOCK_LISTS + 3 * self.state_blocks)

    def blocks_of(self, group: int) -> int:
        """The first column of that group's block table."""
        return self.blocks + group * ceil_div(self.max_model_len, BLOCK_SIZE)

    @cached_property
    def width(self) -> int:
        # A prompt that is only scored may fill the context, and a token is still sampled after it.
        return round_up(self.tokens + self.max_model_len + 1, 4)

    @property
    def result_width(self) -> int:
        return self.pooled_width or TOP_IDS + 2 * self.max_logprobs

    @cached_property
    def for_kernels(self) -> tuple[int, ...]:
        """The numbers in the kernels' SlotTable."""
        return self.width, self.blocks, self.tokens, self.result_width

    def writes(self, step: Step) -> Iterator[tuple[int, int, Words]]:
        """What a step changes before it runs, as (slot, first column, words). No two overlap."""
        for admission in step.admissions:
            for column, words in self._admit(admission):
                yield admission.slot, column, words
        for slot, start, values, group in step.new_blocks:
            yield slot, self.blocks_of(group) + start, values
        for slot, start, values in step.new_tokens:
            yield slot, self.tokens + start, values

    def apply(self, step: Step, table: NDArray[np.int32]) -> None:
        for slot, column, words in self.writes(step):
            table[slot, column : column + len(words)] = words

    def _admit(self, admission: Admission) -> Iterator[tuple[int, NDArray[np.int32]]]:
        sampling = admission.sampling

        def one_if_unset(field: str) -> float:
            return float(getattr(sampling, field)) if sampling.HasField(field) else 1.0

        temperature = one_if_unset("temperature")
        settings = SlotSettings(
            seed=sampling.seed % 2**64,
            prompt_length=admission.prompt_length,
            vocab_size=admission.vocab_size,
            top_k=sampling.top_k if 0 < sampling.top_k < admission.vocab_size else 0,
            logprobs=min(sampling.logprobs, admission.vocab_size) if sampling.HasField("logprobs") else -1,
            biases=len(sampling.logit_bias),
            masked=bool(sampling.allowed_token_ids),
            temperature=temperature if temperature >= np.float32(GREEDY_BELOW) else 0.0,
            top_p=one_if_unset("top_p"),
            min_p=sampling.min_p,
            presence_penalty=sampling.presence_penalty,
            frequency_penalty=sampling.frequency_penalty,
            repetition_penalty=one_if_unset("repetition_penalty"),
            prompt_logprobs=min(sampling.prompt_logprobs, admission.vocab_size),
            second_segment=admission.second_segment,
            adapter_slot=admission.adapter_slot,
        )
        yield 0, np.frombuffer(_SETTINGS.pack(*settings), np.int32)
        if settings.biases:
            ids, values = zip(*sampling.logit_bias.items(), strict=True)
            yield BIAS_IDS, np.array(ids, np.int32)
            yield BIAS_VALUES, np.array(values, np.float32).view(np.int32)
        if settings.masked:
            yield MASK, mask_of(sampling.allowed_token_ids, self.vocab_size)
