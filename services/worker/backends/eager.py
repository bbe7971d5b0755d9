"""Runs layers op by op, on inputs of any size, beside the step loop. Vision towers run this way."""

import contextlib
from abc import ABC, abstractmethod
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .ops import Activations, Ops

# A numpy array or a torch tensor. Model code may slice, reshape and add it, in the ways that the two libraries share.
Array: TypeAlias = Any


class EagerRunner(ABC):
    """Any thread may use it, but one at a time."""

    ops: Ops
    identity = ""  # What can change a bit of the results, beside the back end's own identity.

    @property
    @abstractmethod
    def progress(self) -> int:
        """It grows for as long as the work is not stuck. Any thread may read it."""

    def working(self) -> contextlib.AbstractContextManager[Any]:
        """All ops run within this."""
        return contextlib.nullcontext()

    @abstractmethod
    def upload(self, values: NDArray[np.float32]) -> Array: ...

    @abstractmethod
    def download(self, array: Array) -> NDArray[np.float32]: ...

    @abstractmethod
    def as_activations(self, array: Array) -> Activations:
        """Of an array with two dimensions."""

    @abstractmethod
    def as_array(self, x: Activations) -> Array:
        """A view: writing to it changes `x`."""
