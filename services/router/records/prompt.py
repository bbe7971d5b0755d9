"""A prompt that is ready to run: tokenized, with its images and its final sampling settings."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ...protocol import grammar_pb2, tokenizer_pb2, worker_pb2


@dataclass(frozen=True, eq=False)
class SharedConstraints:
    """A request's grammar, bad words and the like. They can be large, so a worker gets them once for all answers."""

    message: grammar_pb2.Constraints
    id: int = field(default_factory=itertools.count(1).__next__)


@dataclass(frozen=True, eq=False)
class Prompt:
    """What the `n` answers to one prompt share."""

    work: worker_pb2.WorkRequest  # Starts an answer on a worker.
    opening: tokenizer_pb2.OpenAnswer  # Starts an answer on a tokenizer.
    model: str = ""
    decoding_fingerprint: str = ""  # Only a tokenizer with this one may decode the answers.
    images: Mapping[bytes, bytes] = field(default_factory=dict)  # Serialized messages, by hash.
    vocabulary: grammar_pb2.TokenBytes | None = None  # Set if a grammar or the prompt's logprobs need it.
    is_truncated: bool = False  # It may have lost tokens to `truncate_prompt_tokens`.
    reported_stop_ids: frozenset[int] = frozenset()  # The stop tokens that show up as an answer's stop_reason.
    constraints: SharedConstraints | None = None
    stops: tokenizer_pb2.OpenAnswer | None = None  # The stop strings and ids, which a request's prompts share.
    adapter_name: str = ""
    is_pooled: bool = False  # Its answer is a row of numbers, and has no tokens.

    @property
    def served_name(self) -> str:
        """What responses give as their `model`."""
        return self.adapter_name or self.model

    @property
    def token_bytes(self) -> Sequence[bytes] | None:
        return self.vocabulary.tokens if self.vocabulary else None
