"""Where torch's tensors live. This is the CPU; a GPU overrides all of it."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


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
