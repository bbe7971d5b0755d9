"""What planning and loading need of a model, whether its code is ours or transformers'.

A `Model` comes from the config, a `Blueprint` from that and the headers, and `Weights` from that and a device.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

from ..common.settings.parallel import ParallelSettings
from .backends.dtypes import DType
from .backends.interface import Backend, CacheShape, Forward
from .checkpoint.headers import StoredTensor
from .checkpoint.reading import Read
from .checkpoint.ties import CanTie, are_one_tensor

if TYPE_CHECKING:
    from .parallel.communicator import Communicator


class Place(NamedTuple):
    """A rank in a layout. By default, the only one."""

    parts: int = 1
    partition: Sequence[int] = ()
    rank: int = 0
    whole_experts: bool = False


class Portion(NamedTuple):
    """What one rank holds."""

    layers: range
    cache: CacheShape
    heads: int
    weight_bytes: int
    end_bytes: int  # Those of the weights that belong to no layer.
    step_width: int  # About how many numbers a step holds at once, for each of its tokens.
    image_bytes: int = 0  # The most that encoding an image takes meanwhile.
    attention_parity: int = 0  # The position at which a token's attention costs as much as the rest of its layers.


class Weights(Protocol):
    """One rank's, on its device."""

    def randomize(self) -> None: ...

    def read(self, read: Read, progress: Callable[[int, int], None]) -> dict[str, str]:
        """Return a digest of each part that was read."""
        ...

    def forward(self, length: int) -> Forward:
        """For contexts up to that length."""
        ...


class Blueprint(Protocol):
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

    def portion(self, place: Place) -> Portion: ...

    def allocate(self, place: Place, backend: Backend, communicator: "Communicator | None") -> Weights: ...

    def identity(self, place: Place, length: int) -> object:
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

    def check_layout(self, parallel: ParallelSettings, gpus: int | None) -> None:
        """`gpus` is this machine's number, if they will be used and it is known."""
        ...

    def plan(
        self, stored: Mapping[str, StoredTensor] | None, dtype: DType | None, can_tie: CanTie = are_one_tensor
    ) -> Blueprint:
        """With no tensors, the weights will be random. With no type, they keep the checkpoint's.

        `can_tie` decides for tensors that the config ties, if the checkpoint holds both.
        """
        ...
