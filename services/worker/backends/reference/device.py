"""Where torch's tensors live. This is the CPU; a GPU overrides all of it."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


class Event(Protocol):
    """A point in one of the device's streams of work."""

    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


class _Past(Event):
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        return


class Device:
    def __init__(self) -> None:
        self.place = torch.device("cpu")
        self.architecture: str = torch.backends.cpu.get_cpu_capability()
        self.progress = 0  # The reference counts its products here.

    def upload(self, words: NDArray[np.int32]) -> Tensor:
        """Copy a flat array without waiting. The caller must not change it afterwards."""
        return torch.from_numpy(words)

    def download(self, words: Tensor) -> Callable[[], NDArray[np.int32]]:
        """Copy after all the work launched so far. Only the function that this returns waits."""
        return words.numpy

    def new_host_bytes(self, size: int) -> NDArray[np.uint8]:
        """For `copy_beside`. Any thread may call this."""
        return np.empty(size, np.uint8)

    def mark(self) -> Event:
        """The end of the work launched so far."""
        return _Past()

    def wait_for(self, event: Event) -> None:
        """Hold back the work that is launched from now on. The host does not wait."""

    def copy_beside(self, pairs: Sequence[tuple[Tensor, Tensor]], after: Event | None) -> Event:
        """To each first tensor from its second, on a stream that has only these copies, in the order of the calls."""
        for target, source in pairs:
            target.copy_(source)
        return _Past()
