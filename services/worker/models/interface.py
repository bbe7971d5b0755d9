"""What start-up needs of a model, whether its code is built in or transformers'.

A `Model` comes from the config, a `LoadPlan` from that and the files' headers, and `Weights` from that and a device.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ...common.settings.parallel import ParallelSettings
from ..adapters.stacks import AdapterStacks
from ..backends.dtypes import DType
from ..backends.interface import Backend, Forward
from ..cache.spec import CacheSpec
from ..checkpoint.headers import StoredTensor
from ..checkpoint.reading import Reader
from ..checkpoint.ties import CanTie, are_one_tensor
from .image_encoder import ImageEncoder

if TYPE_CHECKING:
    from ..parallel.communicator import Communicator


class RankAssignment(NamedTuple):
    """A rank in a layout. By default, the only one."""

    tp_size: int = 1
    partition: Sequence[int] = ()  # Each pipeline stage's number of layers.
    rank: int = 0
    expert_parallel: bool = False


class Footprint(NamedTuple):
    """What one rank holds."""

    layers: range
    caches: Sequence[CacheSpec]  # In the order in which its forward pass takes them.
    query_width: int  # Of its widest attention.
    weight_bytes: int
    end_bytes: int  # Those of the weights that belong to no block: the embedding, the head and a vision tower.
    step_width: int  # About how many numbers a step holds at once, for each of its tokens.
    image_bytes: int = 0  # The most that encoding an image takes meanwhile.
    attention_crossover: int = 0  # The position at which a token's attention costs as much as the rest of its layers.
    table_width: int = 0  # How many numbers its tables have for each position of the context.
    whole_image_tokens: int = 0  # If an image's tokens all see each other, and so need one step: the most that it has.
    pooled_width: int = 0  # Of a pooling model's results.
    whole_prompts: bool = False  # A prompt's first rows depend on its last, or are pooled with them.


class Weights(Protocol):
    """One rank's, on its device."""

    @property
    def adapters(self) -> AdapterStacks | None: ...

    def randomize(self) -> None: ...

    def read(self, read: Reader, progress: Callable[[int, int], None]) -> dict[str, str]:
        """Return a digest of each tensor, or slice of one, that was read."""
        ...

    def forward(self, length: int) -> Forward:
        """For contexts up to that length."""
        ...

    def draft_forward(self, length: int) -> Forward | None:
        """The same for draft steps, on the ranks that hold an MTP layer."""
        ...

    def image_encoder(self) -> ImageEncoder | None:
        """Call it once the weights are written. Only rank 0 of an image model has one."""
        ...


class LoadPlan(Protocol):
    @property
    def dtype(self) -> DType:
        """Of the weights in memory."""
        ...

    @property
    def types(self) -> str:
        """For people, such as "int4 and float16"."""
        ...

    @property
    def notice(self) -> str:
        """What the user should hear of how the checkpoint is read, if anything."""
        ...

    @property
    def has_mtp(self) -> bool:
        """Whether the flags ask for an MTP layer, and it has one."""
        ...

    def footprint(self, assignment: RankAssignment) -> Footprint: ...

    def allocate(
        self, assignment: RankAssignment, backend: Backend, communicator: "Communicator | None"
    ) -> Weights: ...

    def identity(self, assignment: RankAssignment, length: int) -> object:
        """Terms for the fingerprint: all that can change a logit, but for the weights, their type and the back end."""
        ...


class Model(Protocol):
    """Its repr is the same on every machine that has the same config."""

    @property
    def name(self) -> str: ...

    @property
    def vocab_size(self) -> int: ...

    @property
    def max_length(self) -> int: ...

    @property
    def layers(self) -> int: ...

    @property
    def joined_layers(self) -> int:
        """How many of the last must be on one pipeline stage."""
        ...

    @property
    def is_builtin(self) -> bool:
        """If not, it needs torch, and its answers may depend on the batch."""
        ...

    @property
    def takes_images(self) -> bool: ...

    def check_layout(self, parallel: ParallelSettings, gpus: int | None) -> None:
        """`gpus` is this machine's number, if they will be used and it is known."""
        ...

    def plan(
        self, stored: Mapping[str, StoredTensor] | None, dtype: DType | None, can_tie: CanTie = are_one_tensor
    ) -> LoadPlan:
        """With no tensors, the weights will be random. With no type, they keep the checkpoint's.

        `can_tie` decides for tensors that the config ties, if the checkpoint holds both.
        """
        ...
