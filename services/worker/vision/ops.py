"""The ops that a tower is written in. They run at once, and find their weights by name."""

import contextlib
import enum
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

# An array or a tensor. Towers also slice, reshape and add them, in the ways that numpy and torch share.
Rows: TypeAlias = Any
Floats: TypeAlias = NDArray[np.float32]


class Activation(enum.IntEnum):
    """As in kernels/vision.cpp."""

    SILU = 0
    GELU = 1
    GELU_TANH = 2


class Ops(ABC):
    identity = ""  # What can change a bit of the features, beside the back end's own identity.

    def __init__(self, weights: Mapping[str, Any]) -> None:
        self._weights, self._finished = weights, 0

    @property
    def progress(self) -> int:
        """It grows for as long as the tower is not stuck."""
        return self._finished

    def weight(self, name: str) -> Any:
        return self._weights[f"vision.{name}"]

    def bias(self, name: str) -> Any:
        return self._weights.get(f"vision.{name}.bias")

    def working(self) -> contextlib.AbstractContextManager[Any]:
        """All of an image's ops run within this."""
        return contextlib.nullcontext()

    def upload(self, values: Floats) -> Rows:
        return values

    def download(self, x: Rows) -> Floats:
        return np.array(x)

    @abstractmethod
    def linear(self, x: Rows, name: str) -> Rows: ...

    @abstractmethod
    def norm(self, x: Rows, name: str, eps: float) -> Rows:
        """A layer norm if it has a bias, and else an RMS norm."""

    @abstractmethod
    def activate(self, x: Rows, kind: Activation, times: Rows | None = None) -> Rows:
        """`x` comes from `linear`, and may be overwritten."""

    @abstractmethod
    def attend(self, queries: Rows, keys: Rows, values: Rows, heads: int) -> Rows:
        """Every query sees every key."""
