"""The sum over shared memory on the CPU. It is an op of the recorded step, so no Python runs for it.

The same rounds also carry logits and tokens, for which gloo would take a tenth of a small model's step.
"""

import ctypes
import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ....common.lifecycle.heartbeat import Heart
from ..peer_sum import PeerSum
from . import native
from .memory import new_shared_memory, open_shared_memory
from .recording import Buffer, Kernels, Program

_HEADER_BYTES = 128  # peer_sum.cpp's Region.
_SECONDS_BETWEEN_LOOKS = 1e-4


class CpuPeerSum(PeerSum):
    capacity = 1 << 17  # A larger sum takes several rounds, each of which stays in the processor's cache.

    def __init__(self, kernels: Kernels, rank: int, ranks: int, heart: Heart) -> None:
        self._kernels, self._heart, self._is_aborted = kernels, heart, False
        self.handle = new_shared_memory(_HEADER_BYTES + 2 * 4 * self.capacity)
        self._regions = (ctypes.c_void_p * ranks)()
        self._peers = native.Peers(rank, ranks, self.capacity, self._regions, native.Callback(self._wait))

    def open(self, handles: Sequence[str]) -> None:
        regions = [open_shared_memory(handle) for handle in handles]
        self._regions[:] = [*regions]
        buffers = (ctypes.c_int32 * self.capacity * 2).from_address
        self._buffers = [np.ctypeslib.as_array(buffers(region + _HEADER_BYTES)) for region in regions]

    def takes(self, x: Buffer) -> bool:
        return bool(x.rows.width <= self.capacity)

    def sum(self, x: Buffer) -> None:
        x.recorder.record("sum_over_peers", x.rows, self._peers)

    def sum_now(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        x, count, program = values.copy(), ctypes.c_int32(1), Program(self._kernels)
        rows = native.Rows(x.ctypes.data, ctypes.addressof(count), len(x), len(x), 1)
        program.record("sum_over_peers", rows, self._peers)
        program.run()
        return x

    def gather(self, words: NDArray[np.int32], is_wanted: bool) -> list[NDArray[np.int32]]:
        """Every rank's words, however many. They are empty unless wanted, and after an abort there is no list."""
        sizes = [int(buffer[0]) for buffer in self._publish(np.array([len(words)], np.int32))]
        if self._is_aborted:  # The sizes may be anything.
            return []
        gathered = [np.empty(size * is_wanted, np.int32) for size in sizes]
        for start in range(0, max(sizes), self.capacity):
            span = slice(start, start + self.capacity)
            for theirs, buffer in zip(gathered, self._publish(words[span]), strict=True):
                theirs[span] = buffer[: len(theirs[span])]
        return gathered

    def _publish(self, words: NDArray[np.int32]) -> list[NDArray[np.int32]]:
        """One round. Return each rank's buffer, which holds until this rank's next round."""
        turn = self._kernels.library.next_peer_buffer(self._peers)
        self._buffers[self._peers.rank][turn, : len(words)] = words
        self._kernels.library.meet_peers(self._peers)
        return [buffers[turn] for buffers in self._buffers]

    def abort(self) -> None:
        self._is_aborted = True

    def _wait(self) -> None:
        """The kernel calls this when it has spun for a while. Hang detection must know that this rank only waits."""
        with self._heart.waiting():
            while not (self._is_aborted or self._kernels.library.peers_have_arrived(self._peers)):
                time.sleep(_SECONDS_BETWEEN_LOOKS)
