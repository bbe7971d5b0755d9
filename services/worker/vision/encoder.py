"""From an Image to its features, a slice at a time, so that nothing else changes a bit of them."""

import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from ...common.lifecycle.heartbeat import thread_heartbeat
from ...protocol.image_pb2 import Image, Slice
from ...protocol.report_pb2 import Heartbeat
from .ops import Floats, Ops
from .tower import Grid, Tower

if TYPE_CHECKING:
    from ..backends.interface import Backend
    from ..models.architecture import Architecture

_FINE_STEPS = 64  # As in image.proto.


class TowerEncoder:
    """Any thread may use it, but one at a time."""

    def __init__(self, tower: Tower, ops: Ops) -> None:
        self._tower, self._ops, self.width = tower, ops, tower.outputs
        self.identity = ops.identity
        self._thread: int | None = None  # The one that is encoding.

    def heartbeat(self) -> Heartbeat:
        return thread_heartbeat(self._thread, self._ops.progress)

    def encode(self, image: Image) -> Floats:
        """Raises ValueError for an image that this tower cannot take."""
        if not image.slices or len(image.mean) != 3 or len(image.deviation) != 3 or min(image.deviation) <= 0:
            raise ValueError("the image lacks its slices, or its mean and deviation")
        self._thread = threading.get_ident()
        try:
            return self._encode_slices(image)
        finally:
            self._thread = None

    def _encode_slices(self, image: Image) -> Floats:
        features: list[Floats] = []
        known: dict[bytes, Floats] = {}  # Screenshots and drawings repeat their blank slices.
        with self._ops.working():
            for each in image.slices:
                if (key := each.SerializeToString()) not in known:
                    patches, grid = self._patches(each, image)
                    known[key] = self._ops.download(self._tower.encode(self._ops, self._ops.upload(patches), grid))
                features.append(known[key])
        return np.concatenate(features)

    def _patches(self, own: Slice, image: Image) -> tuple[Floats, Grid]:
        size = self._tower.patch_size
        if not self._tower.takes(grid := Grid(own.height // size, own.width // size)):
            raise ValueError(f"this model's vision tower cannot take a slice of {own.width} x {own.height} pixels")
        pixels = np.frombuffer(own.pixels, "<i2" if own.fine else np.uint8).reshape(own.height, own.width, 3)
        squares = pixels[: grid.high * size, : grid.wide * size].reshape(grid.high, size, grid.wide, size, 3)
        patches = squares.transpose(0, 2, 4, 1, 3).astype(np.float32, order="C")
        patches /= 255 * (_FINE_STEPS if own.fine else 1)
        patches -= np.array(image.mean, np.float32)[:, None, None]
        patches /= np.array(image.deviation, np.float32)[:, None, None]
        return patches.reshape(grid.high * grid.wide, -1), grid


def new_encoder(model: "Architecture", weights: Mapping[str, Any], backend: "Backend") -> TowerEncoder | None:
    """Once the weights are written. None for a text model, and on a rank that lacks the tower."""
    if model.tower is None or "vision.patches" not in weights:
        return None
    from ..backends.cpu.backend import CpuBackend

    if isinstance(backend, CpuBackend):
        from .cpu_ops import CpuOps

        return TowerEncoder(model.tower, CpuOps(weights, backend))
    from ..backends.reference.backend import ReferenceBackend
    from .torch_ops import TorchOps

    assert isinstance(backend, ReferenceBackend)
    return TowerEncoder(model.tower, TorchOps(weights, backend.device.place, backend.activation_type))
