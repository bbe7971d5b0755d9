"""What passes between the scheduler and whatever runs the model. A sequence is sent once, then only what changed."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from ...protocol.common_pb2 import Sampling
from ...protocol.image_pb2 import ImageSpan
from ..cache.adapter_slots import AdapterWrite
from ..cache.copies import Copies
from ..cache.manager import NewBlocks

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# The engine hands these on, and never looks inside.
Floats: TypeAlias = "NDArray[np.float32]"
Mask: TypeAlias = "NDArray[np.int32]"  # A bit for each token, set where it may be chosen.
# By slot, and each holds until its slot gets another. Or, for a sequence with a draft, by ~row for each sampled row.
Masks: TypeAlias = dict[int, Mask]

FAILED_TOKEN = -1  # Sampled from logits that were not finite.


class Admission(NamedTuple):
    """A sequence takes over a slot."""

    slot: int
    prompt_length: int
    vocab_size: int
    sampling: Sampling
    images: tuple[ImageSpan, ...] = ()  # Those that change their rows' positions, or what those see.
    second_segment: int = 0  # Where a pair's second text starts, if the model is told.
    adapter_slot: int = -1


class NewTokens(NamedTuple):
    """New entries for a slot's list of tokens."""

    slot: int
    start: int
    values: list[int]


class Features(NamedTuple):
    """What some of a step's rows start from, in place of their tokens' embeddings. They may be wider than those."""

    row: int  # The first of them.
    values: Floats


@dataclass(slots=True)
class Step:
    admissions: list[Admission] = field(default_factory=list)
    # Only a pipeline is sent sampled tokens. Any other runner appends them to the slot itself.
    new_tokens: list[NewTokens] = field(default_factory=list)
    new_blocks: list[NewBlocks] = field(default_factory=list)

    # Parallel lists: feed `counts[i]` tokens of `slots[i]` from position `starts[i]`, and sample after each of the
    # last `samples[i]` of them. Where the prompt goes on, its own next token is scored, and nothing is chosen.
    slots: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    samples: list[int] = field(default_factory=list)

    features: list[Features] = field(default_factory=list)
    masked: bool = False  # Its sampling waits for masks.
    is_draft: bool = False  # It runs only the model's MTP layer.
    has_adapters: bool = False  # Some of its sequences do. A step without runs none of their kernels.
    adapter_writes: list[AdapterWrite] = field(default_factory=list)  # They come first, and may be all that it has.
    copies: Copies | None = None  # Likewise.

    def add(self, slot: int, start: int, count: int, samples: int) -> None:
        self.slots.append(slot)
        self.starts.append(start)
        self.counts.append(count)
        self.samples.append(samples)


class Logprobs(NamedTuple):
    chosen: float
    top_ids: list[int]
    top_values: list[float]
    rank: int = 0  # Of a prompt's token: 1 for the likeliest, or 0 if the logits were not finite.


class StepResult(NamedTuple):
    tokens: list[int]  # One for each sampled row, in the step's order.
    logprobs: Callable[[int, int], Logprobs]  # Given a row, and how many of the likeliest tokens its slot asked for.
    words: Any = None  # The array that both are read from. A pooling model's rows hold only its float32 results.


class Runner(Protocol):
    depth: int  # How many steps may be launched before the first of them is read.

    @property
    def progress(self) -> int:
        """A count that keeps changing during a long step, where the runner can tell. Any thread may read it."""
        return 0

    def launch(self, step: Step, masks: Callable[[], Masks] | None = None) -> Callable[[], StepResult]:
        """Start a step, after all earlier ones. The function waits for it; its result holds until the next launch.

        `masks` is called once, between the launches of the forward pass and of sampling. It may wait for earlier steps.
        """
        ...
