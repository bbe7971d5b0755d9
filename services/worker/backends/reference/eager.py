"""Runs torch's ops on a stream of their own, so that steps go on meanwhile."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from ..eager import EagerRunner
from .device import Device
from .ops import TorchOps


class _LibraryOps(TorchOps):
    """A slice of an image is never batched with another, so the library's fastest product gives repeatable bits."""

    products = 0

    def linear(self, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        self.products += 1
        kind = self.activation_type
        return functional.linear(x.to(kind), matrix.to(kind), None if bias is None else bias.to(kind))


class TorchEagerRunner(EagerRunner):
    ops: _LibraryOps

    def __init__(self, device: Device, activation_type: torch.dtype) -> None:
        self.ops, self._place, self._stream = _LibraryOps(device, activation_type), device.place, None
        self.identity = f"torch {torch.__version__}"
        if self._place.type == "cuda":
            self.identity += f" {torch.cuda.get_device_name(self._place)}"  # Its libraries choose kernels by the card.
            self._stream = torch.cuda.Stream(self._place)
            self._stream.wait_stream(torch.cuda.current_stream(self._place))  # That stream wrote the weights.

    @property
    def progress(self) -> int:
        return self.ops.products

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._stream:
                stack.enter_context(torch.cuda.device(self._place))
                stack.enter_context(torch.cuda.stream(self._stream))
            yield

    def upload(self, values: NDArray[np.float32]) -> Tensor:
        return torch.from_numpy(values).to(self._place)

    def download(self, array: Tensor) -> NDArray[np.float32]:
        return array.float().cpu().numpy()

    def as_activations(self, array: Tensor) -> Tensor:
        return array

    def as_array(self, x: Tensor) -> Tensor:
        return x
