"""From an Image to its features, a slice at a time, so that nothing else changes a bit of them."""

import threading
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...common.lifecycle.heartbeat import thread_heartbeat
from ...protocol.image_pb2 import Image, Slice
from ...protocol.report_pb2 import Heartbeat
from ..backends.eager import EagerRunner
from ..layers.base import Context
from ..layers.vision import Grid, SliceBatch, VisionTower

Floats = NDArray[np.float32]
_FINE_STEPS = 64  # As in image.proto.


class ImageEncoder:
    """Any thread may use it, but one at a time."""

    def __init__(self, tower: VisionTower, weights: Mapping[str, Any], runner: EagerRunner) -> None:
        self._tower, self._runner, self.width, self.identity = tower, runner, tower.sizes.outputs, runner.identity
        self._context = Context(runner.ops, weights).prepared_for(tower)
        self._thread: int | None = None  # The one that is encoding.

    def heartbeat(self) -> Heartbeat:
        return thread_heartbeat(self._thread, self._runner.progress)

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
        with self._runner.working():
            for each in image.slices:
                if (key := each.SerializeToString()) not in known:
                    known[key] = self._run_tower(*self._patches(each, image))
                features.append(known[key])
        return np.concatenate(features)

    def _run_tower(self, patches: Floats, grid: Grid) -> Floats:
        runner, context = self._runner, replace(self._context, batch=SliceBatch(self._runner, grid))
        features = self._tower.forward(runner.as_activations(runner.upload(patches)), context)
        return runner.download(runner.as_array(features))

    def _patches(self, own: Slice, image: Image) -> tuple[Floats, Grid]:
        size = self._tower.sizes.patch_size
        if not self._tower.takes(grid := Grid(own.height // size, own.width // size)):
            raise ValueError(f"this model's vision tower cannot take a slice of {own.width} x {own.height} pixels")
        pixels = np.frombuffer(own.pixels, "<i2" if own.fine else np.uint8).reshape(own.height, own.width, 3)
        squares = pixels[: grid.high * size, : grid.wide * size].reshape(grid.high, size, grid.wide, size, 3)
        patches = squares.transpose(0, 2, 4, 1, 3).astype(np.float32, order="C")
        patches /= 255 * (_FINE_STEPS if own.fine else 1)
        patches -= np.array(image.mean, np.float32)[:, None, None]
        patches /= np.array(image.deviation, np.float32)[:, None, None]
        return patches.reshape(grid.high * grid.wide, -1), grid
