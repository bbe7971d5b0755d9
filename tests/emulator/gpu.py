"""Takes the place of the back end's `Gpu`, so that all the rest of it runs unchanged on the CPU."""

import ctypes
import itertools

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.emulator import build
from tokenyard.worker.backends.cpu.memory import new_shared_memory, open_shared_memory
from tokenyard.worker.backends.cuda import driver, gpu, programs
from tokenyard.worker.backends.interface import Memory
from tokenyard.worker.backends.reference.device import Device

READS_ON_THE_HOST = {"_local_scalar_dense", "nonzero", "equal", "masked_select"}


class Fault(Exception):
    """A kernel did what a GPU would punish."""


class Graph(TorchDispatchMode):
    """Like a real one, it keeps addresses and numbers as they were, and runs no Python of ours when it is replayed."""

    def __init__(self):
        super().__init__()
        self.nodes, self.threads, self._memory = [], 0, []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        name, options = op.overloadpacket.__name__, options or {}
        assert name not in READS_ON_THE_HOST, f"{name} waits for the device, which a capture cannot"
        result = op(*arguments, **options)
        self._memory.append(result)
        if op._schema.is_mutable:
            self.nodes.append(lambda: op(*arguments, **options))
        elif not op.is_view and "empty" not in name:
            self.nodes.append(lambda: result.copy_(op(*arguments, **options)))
        return result

    def replay(self):
        for node in self.nodes:
            node()


class EmulatedGpu(gpu.Gpu):
    stream, progress = 0x7F0012345678, 0
    # A second stream is modelled by the block mover's own test.
    new_host_bytes, mark, wait_for, copy_beside = (
        Device.new_host_bytes,
        Device.mark,
        Device.wait_for,
        Device.copy_beside,
    )

    def __init__(self):
        self.place, self.name, self.architecture = torch.device("cpu"), "emulator", "sm_90"
        self.multiprocessors, self.shared_bytes = 2, 227 << 10
        self.free, self.peak = Memory(7 << 27, 1 << 30), 1 << 20
        self.sources = dict(programs.sources())
        self.backwards = itertools.cycle([False, True, True])  # For each launch.
        self.waits = 0
        self.capturing = None

    def install(self, replace):
        """Make this the GPU that a worker finds. `replace` is setattr, or a MonkeyPatch's."""
        replace(driver, "look_for_gpu", lambda: driver.Found(True, cuda=13, oldest_card=(9, 0)))
        replace(gpu, "open_gpu", lambda index: self)
        return self

    def compiler_version(self):
        return "emulator"

    def build(self, program):
        return build.build(program, self.sources)

    def load(self, built, name, sizes, shared_bytes):
        assert not self.capturing, "a module cannot be loaded during a capture"
        library = ctypes.CDLL(str(built))
        real_sizes, entry = library[f"sizes_of_{name}"], library[f"launch_{name}"]
        real_sizes.restype, entry.restype = ctypes.POINTER(ctypes.c_int), ctypes.c_char_p
        entry.argtypes = [*[ctypes.c_uint] * 4, ctypes.c_bool, ctypes.c_void_p]
        assert list(itertools.takewhile(bool, real_sizes())) == list(sizes)

        def launch(grid, threads, shared, arguments):
            assert shared <= max(shared_bytes, 48 << 10) <= self.shared_bytes
            pointers = (ctypes.c_void_p * len(sizes)).from_address(arguments)
            values = [
                ctypes.create_string_buffer(ctypes.string_at(*each)) for each in zip(pointers, sizes, strict=True)
            ]

            def run():
                copied = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
                # Ranks' blocks wait for each other, and here only one runs at a time, so they must keep one order.
                backwards = next(self.backwards) and name != "sum_over_peers"
                if fault := entry(*grid, threads, shared, backwards, copied):
                    raise Fault(f"{name}: {fault.decode()}")

            if self.capturing:
                self.capturing.threads += grid[0] * grid[1] * threads
            self.enqueue(run)

        return launch

    def enqueue(self, work):
        self.capturing.nodes.append(work) if self.capturing else work()

    def split_sums(self, allowed):
        pass

    def multiply(self, x, matrix, out):
        """In an order of sums that is not the kernels'."""
        return out.copy_(x.float() @ matrix.float().T)

    def new_shared_memory(self, size):
        return open_shared_memory(handle := new_shared_memory(size)), handle

    def open_shared_memory(self, handle):
        return open_shared_memory(handle)

    def new_host_word(self):
        return torch.zeros(1, dtype=torch.int32, device="cpu")

    def upload(self, words):
        assert not self.capturing and words.ndim == 1
        return torch.from_numpy(words.copy())

    def download(self, words):
        assert not self.capturing
        copied = words.clone()

        def wait():
            self.synchronize()
            return copied.numpy()

        return wait

    def synchronize(self):
        assert not self.capturing
        self.waits += 1

    def capture(self, works):
        """To save time, only the last and smallest is really run as a warm-up."""
        self._loaded(works[:-1])
        works[-1]()
        return [self._record(work).replay for work in works]

    def seconds(self, works, repeats=3):
        """Not times: a stand-in that differs between tiles, and is least for cuBLAS."""
        return [1e-6 + 1e-9 * self._record(work).threads for work in self._loaded(works)]

    def memory(self):
        return self.free

    def peak_bytes(self):
        return self.peak

    def kept_bytes(self):
        return 0

    def _loaded(self, works):
        """Run only so far as to load the kernels."""
        self.enqueue = lambda work: None
        try:
            for work in works:
                work()
        finally:
            del self.enqueue
        return works

    def _record(self, work):
        try:
            with Graph() as self.capturing:
                work()
            return self.capturing
        finally:
            self.capturing = None
