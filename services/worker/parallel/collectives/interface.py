"""How ranks exchange tensors. Every rank of a set makes matching calls, in the same order."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

Transfers = Sequence[tuple[int, Tensor]]  # Each with the other's rank within the set.


class Collectives(ABC):
    """Tensors are contiguous, and not empty. A call takes effect in order with the device's other work."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    @property
    def others(self) -> list[int]:
        return [rank for rank in range(self.size) if rank != self.rank]

    @abstractmethod
    def all_reduce(self, x: Tensor) -> None:
        """Sum in place, in an order that the library may choose by the size."""

    @abstractmethod
    def exchange(self, sends: Transfers, receives: Transfers) -> None:
        """Send and receive, all at once."""

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        """`out` has a row for each rank's `x`."""
        out[self.rank].copy_(x)
        self.exchange([(other, x) for other in self.others], [(other, out[other]) for other in self.others])

    def check(self) -> None:  # noqa: B027
        """Raise PeerLost if work that was launched has failed. Any thread may call this."""

    def abort(self) -> None:  # noqa: B027
        """Unblock the work that waits for a lost rank. That work then runs on stale data, so its results are wrong."""


class Muted(Collectives):
    """Lets a rank warm up alone, using as much memory as the real exchanges do. It receives random values."""

    def __init__(self, rank: int, size: int) -> None:
        super().__init__(rank, size)
        torch.manual_seed(0)  # So that the self-test is the same at every start.

    def all_reduce(self, x: Tensor) -> None:
        pass

    def exchange(self, sends: Transfers, receives: Transfers) -> None:
        for _, tensor in receives:
            tensor.normal_() if tensor.is_floating_point() else tensor.zero_()
