"""vLLM's `SamplingParams`. The router checks their ranges, so a bad value is refused by `generate` or `chat`."""

import copy
import dataclasses
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

# They change only how vLLM stores or delivers a result. Fast tokenizers add no spaces in any case.
_WITHOUT_EFFECT = ("spaces_between_special_tokens", "flat_logprobs", "output_kind", "skip_reading_prefix_cache")


@dataclass
class StructuredOutputsParams:
    """Give exactly one of the first five. The router refuses the others, unless they have their default values."""

    json: str | Mapping[str, Any] | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    structural_tag: str | None = None


@dataclass
class SamplingParams:
    """Each field means what it does in the HTTP API, but has vLLM's default. None takes the model's own default."""

    n: int = 1
    _: dataclasses.KW_ONLY
    presence_penalty: float | None = 0.0
    frequency_penalty: float | None = 0.0
    repetition_penalty: float | None = 1.0
    temperature: float | None = 1.0
    top_p: float | None = 1.0
    top_k: int | None = 0
    min_p: float | None = 0.0
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    max_tokens: int | None = 16  # None allows all the room that the prompt leaves.
    min_tokens: int = 0
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    thinking_token_budget: int | None = None
    # The router refuses these, unless they ask for nothing.
    best_of: int | None = None
    logits_processors: Sequence[Any] | None = None
    logprob_token_ids: Sequence[int] | None = None
    repetition_detection: Any = None
    # These have no effect.
    spaces_between_special_tokens: bool = True
    flat_logprobs: bool = False
    output_kind: Any = None
    skip_reading_prefix_cache: bool | None = None

    @classmethod
    def from_optional(cls, **fields: Any) -> Self:
        """As in vLLM, None here stands for the field's default, except for `max_tokens`."""
        return cls(**{name: value for name, value in fields.items() if value is not None or name == "max_tokens"})

    def clone(self) -> Self:
        return copy.deepcopy(self)


def to_fields(params: SamplingParams) -> dict[str, Any]:
    """The fields of a request's body."""
    if not isinstance(params, SamplingParams):
        raise TypeError(f"sampling_params: give tokenyard's SamplingParams, not {type(params).__name__}")
    given = {field.name: getattr(params, field.name) for field in dataclasses.fields(params)}
    for name in ("detokenize", *_WITHOUT_EFFECT):
        del given[name]
    for name in ("logprobs", "prompt_logprobs"):
        if isinstance(given[name], bool):
            given[name] = int(given[name])
    for name in ("max_tokens", "min_tokens", "truncate_prompt_tokens"):  # They are used before the router sees them.
        if not isinstance(given[name], numbers.Real | None):
            raise TypeError(f"{name}: give a whole number, not {type(given[name]).__name__}")
    for name, value in given.items():
        if isinstance(value, float) and not math.isfinite(value):  # JSON would carry it as null, which is the default.
            raise ValueError(f"{name}: it must be finite, not {value}")
    return {name: value for name, value in given.items() if value is not None}
