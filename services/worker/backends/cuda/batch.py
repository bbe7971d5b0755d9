"""What the kernels read of a step, all of it on the device."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from ..ops import Head
from ..reference.runner import TorchBatch


class AttentionLists(NamedTuple):
    """As in `AttentionWork`. None stands for a list that is known to be empty."""

    narrow: Tensor | None
    wide: Tensor | None
    merges: Tensor | None
    parts: int  # In a graph, the most that there can be.


@dataclass(frozen=True)
class CudaBatch(TorchBatch):
    """Its rows may be padded, with slots of -1."""

    attention: AttentionLists
    feature_rows: Tensor  # As the kernel `embed` takes them.
    logits: Tensor  # Room for them. All graphs write to the same.
    bounds: Tensor  # As recurrence.cu takes them. Only a model with a state has them written.
    defer_head: Callable[[Head, Tensor], None] | None = None  # In a graph, which leaves the head to another.

    @property
    def token_places(self) -> dict[str, object]:
        """The arguments by which a kernel finds each row's sequence and token."""
        return {"table": self, "slots": self.slots, "positions": self.positions}
