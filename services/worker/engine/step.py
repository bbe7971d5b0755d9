"""What passes between the scheduler and whatever runs the model. A sequence is sent once, then only what changed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from ...protocol.common_pb2 import Sampling

FAILED_TOKEN = -1  # Sampled from logits that were not finite.


class Admission(NamedTuple):
    """A sequence takes over a slot."""

    slot: int
    prompt_length: int
    vocab_size: int
    sampling: Sampling


class Run(NamedTuple):
    """New entries for a slot's list of tokens, or of blocks."""

    slot: int
    start: int
    values: list[int]


@dataclass(slots=True)
class Step:
    admissions: list[Admission] = field(default_factory=list)
    # Only a pipeline is sent sampled tokens. Any other runner appends them to the slot itself.
    new_tokens: list[Run] = field(default_factory=list)
    new_blocks: list[Run] = field(default_factory=list)

    # Parallel lists: feed `counts[i]` tokens of `slots[i]` from position `starts[i]`, and sample after each of the
    # last `samples[i]` of them.
    slots: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    samples: list[int] = field(default_factory=list)


class Logprobs(NamedTuple):
    chosen: float
    top_ids: list[int]
    top_values: list[float]


class StepResult(NamedTuple):
    tokens: list[int]  # One for each sampled row, in the step's order.
    logprobs: Callable[[int, int], Logprobs]  # Given a row, and how many of the likeliest tokens its slot asked for.
    words: Any = None  # The array that both are read from.


class Runner(Protocol):
    depth: int  # How many steps may be launched before the first of them is read.

    @property
    def progress(self) -> int:
        """A count that keeps changing during a long step, where the runner can tell. Any thread may read it."""
        return 0

    def launch(self, step: Step) -> Callable[[], StepResult]:
        """Start a step, after all earlier ones. The function waits for it; its result holds until the next launch."""
        ...
