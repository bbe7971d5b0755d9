"""A request, as the worker holds it."""

from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, NamedTuple, Protocol

from ...protocol.common_pb2 import Sampling
from ...protocol.image_pb2 import ImagePlace
from ..cache.adapter_slots import Adapter
from ..cache.manager import BlockTable
from .step import Floats, Mask

PRIORITY = attrgetter("priority")  # The sort key of every queue of sequences.


class MaskSource(Protocol):
    """Says which tokens an answer may take next, as a grammar does."""

    @property
    def settled(self) -> bool:
        """Whether the next mask is also every later one."""
        ...

    def advance(self, tokens: list[int]) -> bool:
        """Take the answer's next tokens. Return whether they complete it."""
        ...

    def next_mask(self) -> "Mask | None":
        """None if the answer must end here."""
        ...

    @property
    def looks_ahead(self) -> bool:
        """Whether `masks_along` costs no more than so many masks do."""
        ...

    def masks_along(self, mask: Mask, draft: list[int], deadline: float) -> "list[Mask]":
        """Given the next mask: that after each draft token, as long as the answer could go on that way."""
        ...


class Pooling(Protocol):
    """What one input of a pooling model asks for."""

    @property
    def second_segment(self) -> int: ...

    def finish(self, words: Any) -> bytes:
        """From its row of a step's results to what the router is sent. It may raise a RequestError."""
        ...


class Rows(NamedTuple):
    """One sequence's share of a step's results."""

    sequence: "Sequence"
    scores: int  # The first rows are for tokens of its prompt.
    samples: int  # The others choose tokens. They are none, or one more than the draft has tokens.
    draft: list[int]


@dataclass(slots=True, eq=False)
class Sequence:
    key: Any  # The caller's own.
    tokens: list[int]  # The prompt, then the answer so far.
    prompt_length: int
    max_length: int  # Of prompt and answer together.
    sampling: Sampling
    vocab_size: int  # No id from this one up is chosen.
    stop_ids: frozenset[int] = frozenset()
    priority: int = 0  # Lower goes first.
    cache_salt: bytes = b""
    rules: Any = None  # Its constraints, which the choices of one request share. The caller makes `guide` from them.
    guide: MaskSource | None = None
    images: list[ImagePlace] = field(default_factory=list)
    features: dict[bytes, Floats] = field(default_factory=dict)  # By hash, until the prompt is fed.
    unscored: int = 0  # How many of the prompt's last tokens want logprobs that no launched step gives.
    pooling: Pooling | None = None  # If so, it ends with its prompt.
    adapter: Adapter | None = None

    # The next step verifies as many of these draft tokens as it has room for, and rolls back the rejected ones.
    draft: list[int] = field(default_factory=list)

    # The state that the scheduler and the cache manager keep.
    slot: int = -1  # Its row in the slot table while it runs.
    adapter_slot: int = -1  # Where its adapter is on the device, once it has claimed that place.
    table: BlockTable = field(default_factory=lambda: BlockTable([], []))
    block_hashes: list[bytes] = field(default_factory=list)
    computed: int = 0  # Positions whose keys and values are in the cache, or will be when launched steps end.
    # A recurrent state cannot be rolled back, so it is kept from before a draft. These accepted tokens are fed again.
    refed: int = 0
    sent: int = 0  # In a pipeline: how many of `tokens` the first stage has.
    tokens_in_flight: int = 0  # Tokens that launched steps will yield, and that the host has not read yet.
    drafting: bool = False  # It sits out until a launched step is read, which may drop a draft or its sample.
    failed_on_draft: bool = False  # Its logits were not finite in such a step, so it takes no more drafts.
    decode_rows: Rows | None = None  # Its share of every step, while all it needs is to be fed its last token.
    has_last_mask: bool = False  # Its slot has a mask that will not change again.
    cached_tokens: int | None = None  # How much of the prompt the prefix cache held when it first ran.
    finished: bool = False
    has_logprobs: bool = field(init=False)

    def __post_init__(self) -> None:
        self.has_logprobs = self.sampling.HasField("logprobs")

    @property
    def first_scoring(self) -> int:
        """The position whose logits score the first token that is still unscored."""
        return self.prompt_length - 1 - self.unscored

    @property
    def reusable(self) -> int:
        """How many tokens may come from the prefix cache: not those whose logits are needed."""
        return self.first_scoring if self.unscored else len(self.tokens) - 1

    @property
    def takes_drafts(self) -> bool:
        """Only a sequence that is decoding does, and only if its guide can make masks along a draft."""
        is_decoding = self.computed + self.refed + 1 >= len(self.tokens) > self.prompt_length
        return is_decoding and not self.failed_on_draft and (not self.guide or self.guide.looks_ahead)

    def take_scores(self, end: int) -> int:
        """How many more of the prompt's tokens get their logprobs from a step that feeds it up to `end`."""
        scores = max(min(end, self.prompt_length - 1) - self.first_scoring, 0)
        self.unscored -= scores
        return scores
