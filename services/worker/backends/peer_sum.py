"""A sum over one machine's tensor-parallel ranks, through memory that they share, in one round.

Each rank copies its addend to its own region, and raises its count of sums. When every rank's count has got that far,
it adds all the addends itself, in rank order and in float32. Those are the bits that the collectives give. Two buffers
take turns, so no second wait is needed: a rank can only start sum n + 2 once all the others have finished sum n.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .ops import Activations


class PeerSum(ABC):
    """Making it and opening it raise OSError if the memory cannot be shared."""

    handle: str  # By which the other ranks find this one's region.
    capacity: int  # The most numbers in one round.

    @abstractmethod
    def open(self, handles: Sequence[str]) -> None:
        """Every rank's, in order."""

    @abstractmethod
    def takes(self, x: Activations) -> bool:
        """It depends only on the shape and the type, so all ranks agree."""

    @abstractmethod
    def sum(self, x: Activations) -> None:
        """In place, as an op of the step."""

    @abstractmethod
    def sum_now(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        """For the probe."""

    @abstractmethod
    def abort(self) -> None:
        """From any thread: stop waiting for the others, for good. All later sums are wrong."""
