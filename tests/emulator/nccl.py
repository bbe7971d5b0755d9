"""NCCL for the emulator, underneath the real cupy. It moves bytes between processes, and ends one that misuses it.

It is as strict as NCCL may be: a send waits for its receive, and the order of an all-reduce changes with its size.
NCCL_DOUBLE_FAULTS names some of FAULTS, which it then suffers as a host would, until their switches are set.
"""

import ctypes
import functools
import inspect
import mmap
import os
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from multiprocessing import connection
from pathlib import Path

import torch

from tests.emulator import build
from tests.emulator.gpu import EmulatedGpu

TYPES = {2: torch.int32, 6: torch.float16, 7: torch.float32, 9: torch.bfloat16}  # ncclDataType_t.
SUM = 0
CUDA_ERROR, SYSTEM_ERROR = 1, 2  # ncclResult_t.
# Each with its cure, and for one that fails a communicator's start, the status and the warning.
FAULTS = {
    "hang": ("NCCL_P2P_DISABLE=1",),
    "wrong values": ("NCCL_P2P_DISABLE=1",),
    "segfault": ("NCCL_CUMEM_HOST_ENABLE=0",),
    "three ranks": ("NCCL_NVLS_ENABLE=0", CUDA_ERROR, "Cuda failure 1 'invalid argument'"),
    "plug-in": ("NCCL_NET_PLUGIN=none", SYSTEM_ERROR, "NET/OFI found no fabric"),
    "locked memory": ("NCCL_IB_DISABLE=1", SYSTEM_ERROR, "Call to ibv_reg_mr failed"),
    "incurable": ("", SYSTEM_ERROR, "Could not find a route between two GPUs"),
}


def suffers(fault):
    name, _, value = FAULTS[fault][0].partition("=")
    return fault in os.environ.get("NCCL_DOUBLE_FAULTS", "").split(",") and os.environ.get(name) != value


class Communicator:
    def __init__(self, name, size, rank):
        self.size, self.rank = size, rank
        self.others = [other for other in range(size) if other != rank]
        self.error, self.aborted = 0, threading.Event()
        listener = connection.Listener(f"\0{name}-{rank}", backlog=size)
        self._to = {other: _connect(f"\0{name}-{other}", rank) for other in self.others}
        self._from = {arrived.recv(): arrived for arrived in (listener.accept() for _ in self.others)}

    def send(self, other, call, data):
        self._to[other].send((call, data))
        self._to[other].recv()

    def receive(self, other, call):
        theirs, data = self._from[other].recv()
        assert theirs == call, f"rank {self.rank} is in {call}, and rank {other} in {theirs}"
        self._from[other].send(None)
        return data

    def gather(self, call, data):
        sends = [functools.partial(self.send, other, call, data) for other in self.others]
        received = _at_once([functools.partial(self.receive, other, call) for other in self.others] + sends)
        return [*received[: self.rank], data, *received[self.rank : self.size - 1]]


class Nccl:
    def __init__(self, gpu):
        self.gpu, self.communicators, self.calls = gpu, {}, []
        self.fails_with = 0  # From now on, work hangs with this as the asynchronous error, until it is aborted.
        self.failing_link = None  # If this is set, only the communicator with that index does.
        self._tensors, self._group, self._every = {}, None, []
        source = Path(__file__).with_name("nccl_double.c").read_text()
        flags = ["-Wl,-soname,libnccl.so.2"]
        library = ctypes.CDLL(build.compile_library({"double.c": source}, "double.c", flags, "gcc"))
        self._handler = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_ssize_t))(self._handle)
        ctypes.c_void_p.in_dll(library, "handler").value = ctypes.cast(self._handler, ctypes.c_void_p).value
        data_ptr = torch.Tensor.data_ptr

        def noted_data_ptr(tensor):
            self._tensors[data_ptr(tensor)] = tensor.numel(), tensor.dtype, tensor.is_contiguous()
            return data_ptr(tensor)

        torch.Tensor.data_ptr = noted_data_ptr

    def ncclGetUniqueId(self, address):
        ctypes.memmove(address, b"\0\xff" + os.urandom(126), 128)  # A real one is no C string either.

    def ncclCommInitRankConfig(self, address, size, unique_id, rank):
        assert 0 <= rank < size
        if suffers("segfault") and rank == 1:
            ctypes.string_at(0)
        for fault, (_, *failure) in FAULTS.items():
            if failure and suffers(fault) and rank == 1 and (size >= 3 or fault != "three ranks"):
                if os.environ.get("NCCL_DEBUG") in ("WARN", "INFO"):
                    os.write(1, f"\nhost:{os.getpid()}:1 [{rank}] init.cc:1 NCCL WARN {failure[1]}\n".encode())
                return failure[0]
        communicator = Communicator(ctypes.string_at(unique_id, 128)[-16:].hex(), size, rank)
        self.communicators[id(communicator)] = communicator
        self._every.append(communicator)
        ctypes.c_void_p.from_address(address).value = id(communicator)
        return None

    def ncclCommGetAsyncError(self, comm, address):
        ctypes.c_int.from_address(address).value = self.communicators[comm].error

    def ncclCommAbort(self, comm):
        Path(os.environ["NCCL_DOUBLE_ABORTS"]).touch()
        self.communicators.pop(comm).aborted.set()

    def ncclGroupStart(self):
        assert self._group is None
        self._group = []

    def ncclGroupEnd(self):
        works, self._group = self._group, None
        assert works
        self.gpu.enqueue(lambda: _at_once(works))

    def ncclAllReduce(self, source, target, count, kind, op, comm, stream):
        assert op == SUM
        size = self._size(source, count, kind)
        self._size(target, count, kind)

        def work(own):
            parts = own.gather(("all-reduce", count, kind), ctypes.string_at(source, size))
            if count > 1000 and suffers("wrong values"):
                parts[-1] = parts[-1][:-8] + bytes(8)
            first = count // 7 % own.size
            tensors = [torch.frombuffer(bytearray(each), dtype=TYPES[kind]) for each in parts[first:] + parts[:first]]
            ctypes.memmove(target, functools.reduce(torch.add, tensors).view(torch.uint8).numpy().tobytes(), size)

        self._launch(comm, stream, work)

    def ncclAllGather(self, source, target, count, kind, comm, stream):
        size, ranks = self._size(source, count, kind), self.communicators[comm].size
        assert not target - size < source < target + self._size(target, ranks * count, kind), "the buffers overlap"

        def work(own):
            parts = own.gather(("all-gather", count, kind), ctypes.string_at(source, size))
            ctypes.memmove(target, b"".join(parts), ranks * size)

        self._launch(comm, stream, work)

    def ncclSend(self, source, count, kind, peer, comm, stream):
        size = self._size(source, count, kind)
        self._launch(comm, stream, lambda own: own.send(peer, (count, kind), ctypes.string_at(source, size)))

    def ncclRecv(self, target, count, kind, peer, comm, stream):
        size = self._size(target, count, kind)
        self._launch(comm, stream, lambda own: ctypes.memmove(target, own.receive(peer, (count, kind)), size))

    def _size(self, address, count, kind):
        assert self._tensors[address] == (count, TYPES[kind], True), "that is not the tensor at this address"
        return count * TYPES[kind].itemsize

    def _launch(self, comm, stream, work):
        assert stream == self.gpu.stream, "that is not the step's stream"
        if (communicator := self.communicators.get(comm)) is None:  # Aborted, by another thread.
            return
        self.calls.append((inspect.currentframe().f_back.f_code.co_name, bool(self.gpu.capturing)))

        def run():
            if suffers("hang"):
                _hang_with_shared_memory()
            link = self._every.index(communicator)
            if self.fails_with and self.failing_link in (None, link):
                communicator.error = self.fails_with
                communicator.aborted.wait()
            else:
                _or_exit(work, communicator)

        self.gpu.enqueue(run) if self._group is None else self._group.append(run)

    def _handle(self, name, arguments):
        def call():
            method = getattr(self, name.decode())
            return method(*arguments[: method.__code__.co_argcount - 1])

        return _or_exit(call) or 0


def _or_exit(function, *arguments):
    try:
        return function(*arguments)
    except (EOFError, ConnectionError):  # The other rank has gone, which NCCL would not notice either.
        threading.Event().wait()
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def _hang_with_shared_memory():
    """NCCL would remove the file once the peer had opened it."""
    with open(f"/dev/shm/nccl-{os.environ['TOKENYARD_TEST_RUN']}-{os.getpid()}", "w+b") as file:
        file.truncate(mmap.PAGESIZE)
        with mmap.mmap(file.fileno(), 0):
            threading.Event().wait()


def _at_once(works):
    with ThreadPoolExecutor(len(works)) as pool:
        return list(pool.map(_or_exit, works))


def _connect(address, rank):
    while True:
        try:
            client = connection.Client(address)
        except ConnectionRefusedError:
            time.sleep(0.02)
        else:
            client.send(rank)
            return client


@functools.cache
def installed():
    """The emulator and its NCCL, as what this process finds."""
    torch.set_num_threads(1)
    return Nccl(EmulatedGpu().install(setattr))


def install(rank):
    installed()
