"""An H100 whose driver does nothing and whose tensors hold nothing, so that launches can be counted at real shapes."""

import contextlib
from collections import defaultdict

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.emulator.gpu import EmulatedGpu
from tokenyard.worker.backends.cuda.backend import CudaBackend
from tokenyard.worker.backends.cuda.warm_up_steps import varied_step
from tokenyard.worker.backends.interface import Memory
from tokenyard.worker.backends.slot_table import SlotLayout
from tokenyard.worker.models import builtin


class Counts(TorchDispatchMode):
    """The names of our kernels and of torch's. Copies to and from the host are no kernels, and are left out."""

    def __init__(self):
        super().__init__()
        self.direct, self.replayed = [], []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        if not op.is_view and "empty" not in op.__name__:
            self.direct.append(op.overloadpacket.__name__)
        return op(*arguments, **options or {})


class IdleGpu(EmulatedGpu):
    def __init__(self):
        super().__init__()
        self.place, self.multiprocessors, self.free = torch.device("meta"), 132, Memory(79 << 30, 80 << 30)
        self._counts, self.blocks = None, defaultdict(set)  # The sizes of each kernel's grids.

    def install(self, replace):
        """With no values there is nothing to make up or to test. One step shows the back end its layers."""

        def warm_up(backend, forward, limits, specs):
            backend.role, role = backend.role._replace(capturable=False), backend.role
            step = varied_step(SlotLayout(limits.layout.vocab_size, 64))
            backend.new_runner(forward, backend.new_cache(specs, step.blocks), step.limits).launch(step.step)
            backend.role = role
            return 0

        replace(CudaBackend, "warm_up", warm_up)
        replace(builtin, "randomize_weights", lambda *_: None)
        return super().install(replace)

    @contextlib.contextmanager
    def counting(self):
        with Counts() as self._counts:
            yield self._counts
        self._counts = None

    def build(self, program):
        return None

    def load(self, built, name, sizes, shared_bytes):
        def launch(grid, threads, shared, arguments):
            if self._counts:
                self._counts.direct.append(name)
                self.blocks[name].add(grid[0] * grid[1])

        return launch

    def upload(self, words):
        return torch.empty(len(words), dtype=torch.int32, device="meta")

    def download(self, words):
        return lambda: np.zeros(words.shape, np.int32)

    def capture(self, works):
        """A work runs only when it is first replayed, but for the first, which shows the runner its head."""
        works[0]()
        return [self._replay(work) for work in works]

    def _replay(self, work):
        captured = []

        def replay():
            counts = self._counts
            if not captured:
                start = len(counts.direct)
                work()
                captured.extend(counts.direct[start:])
                del counts.direct[start:]
            counts.replayed += captured

        return replay
