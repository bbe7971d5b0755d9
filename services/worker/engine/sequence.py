"""A request, as the worker holds it."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from ...protocol.common_pb2 import Sampling
from ...protocol.image_pb2 import ImagePlace
from .step import Floats

if TYPE_CHECKING:
    from ..guidance.guide import Guide
    from ..guidance.rules import Rules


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
    rules: "Rules | None" = None  # Shared by the choices of one request. `guide` is made from them.
    guide: "Guide | None" = None
    images: list[ImagePlace] = field(default_factory=list)
    features: dict[bytes, Floats] = field(default_factory=dict)  # By hash, until the prompt is fed.
    unscored: int = 0  # How many of the prompt's last tokens want logprobs that no launched step gives.

    # Guesses at the next tokens. The next step checks as many as it has room for, and rolls back the wrong ones.
    draft: list[int] = field(default_factory=list)

    # The scheduler's own state.
    slot: int = -1  # Its row in the slot table while it runs.
    blocks: list[int] = field(default_factory=list)
    block_hashes: list[bytes] = field(default_factory=list)
    published: int = 0  # How many of `blocks` have been offered to the prefix cache.
    computed: int = 0  # Positions whose keys and values are in the cache, or will be when launched steps end.
    sent: int = 0  # In a pipeline: how many of `tokens` the first stage has.
    awaited: int = 0  # Tokens that launched steps will yield, and that the host has not read yet.
    drafting: bool = False  # It sits out until a launched step is read, which may drop a draft or its sample.
    failed_on_draft: bool = False  # Its logits were not finite in such a step, so it takes no more drafts.
    steady: Rows | None = None  # Its share of every step, while all it needs is to be fed its last token.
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
    def takes_drafts(self) -> bool:
        """It must be decoding. And a slot has one mask, which must not change from token to token."""
        is_decoding = self.computed + 1 >= len(self.tokens) > self.prompt_length
        return is_decoding and not self.failed_on_draft and (self.has_last_mask or not self.guide)
