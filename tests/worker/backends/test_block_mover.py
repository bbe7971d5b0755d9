"""The mover of torch's back ends, on a device whose second stream is as early or as late as its events allow."""

import random

import numpy as np
import pytest
import torch

from tokenyard.worker.backends.reference.block_mover import TorchBlockMover
from tokenyard.worker.backends.reference.cache import new_torch_cache, stripes_of
from tokenyard.worker.backends.reference.device import Device
from tokenyard.worker.cache.spec import CacheSpec

SPECS = [CacheSpec(1, 8), CacheSpec(1, 8), CacheSpec(2, 8, is_fp8=True), CacheSpec(1, 4, is_latent=True)]
BLOCKS = 12


class Copied:
    def __init__(self, device):
        self.device, self.count = device, len(device.queued)

    def query(self):
        return self.device.done >= self.count

    def synchronize(self):
        while not self.query():
            for target, source in self.device.queued[self.device.done]:
                target.copy_(source)
            self.device.done += 1


class LateDevice(Device):
    """It makes a copy only when something waits for it."""

    def __init__(self):
        super().__init__()
        self.queued, self.done = [], 0

    def wait_for(self, event):
        event.synchronize()

    def copy_beside(self, pairs, after):
        self.queued.append(pairs)
        return Copied(self)


@pytest.mark.parametrize("device", [Device, LateDevice])
@pytest.mark.parametrize("buffer_bytes", [1, 4000, 1 << 20])
def test_blocks_come_back_whole_however_late_the_copies_are(device, buffer_bytes):
    rng, caches = random.Random(0), new_torch_cache(SPECS, BLOCKS, torch.bfloat16, torch.device("cpu"))
    mover = TorchBlockMover(device(), stripes_of(caches, SPECS, torch.bfloat16), buffer_bytes)
    layers, rows, saved = [each.pages.view(torch.uint8) for each in caches], mover.new_rows(BLOCKS), {}

    def contents(block):
        return np.concatenate([layer[block].numpy().ravel() for layer in layers])

    for _ in range(60):
        for layer in layers:  # As a step would.
            layer.random_(256)
        loads = {slot: rng.randrange(BLOCKS) for slot in rng.sample(sorted(saved), rng.randint(0, len(saved)))}
        loads = {slot: block for block, slot in {block: slot for slot, block in loads.items()}.items()}
        saves = {slot: rng.randrange(BLOCKS) for slot in range(BLOCKS) if slot not in loads and rng.random() < 0.6}
        saved |= {slot: contents(block) for slot, block in saves.items()}
        wait = mover.move(*([(block, rows[slot]) for slot, block in own.items()] for own in (saves, loads)))
        assert all((contents(block) == saved[slot]).all() for slot, block in loads.items())
        if rng.random() < 0.2:
            wait()
            assert all((rows[slot] == saved[slot]).all() for slot in saves)
