"""The sum over peer memory on GPUs. It has never run on a real card, so NCCL is the default."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ....common.units import ceil_div
from ..dtypes import DType
from ..peer_sum import PeerSum
from .gpu import Gpu
from .launch import Library
from .programs import MOST_PEERS, PEER_BLOCKS, peer_sum_program

_THREADS = 512
_HEADER_BYTES = 4 * PEER_BLOCKS * (1 + MOST_PEERS)  # peer_sum.cu's Region.
_MOST_BYTES_READ = 2 << 20  # Each rank reads all the addends, so past this a ring is quicker.


class GpuPeerSum(PeerSum):
    def __init__(self, gpu: Gpu, dtype: DType, rank: int, ranks: int) -> None:
        if ranks > MOST_PEERS:
            raise OSError(f"it takes at most {MOST_PEERS} ranks")
        self._gpu, self._rank, self._ranks, self._element = gpu, rank, ranks, getattr(torch, dtype.name)
        self.capacity = _MOST_BYTES_READ // (ranks * dtype.size) // 8 * 8
        self._kernel = Library(gpu).get(peer_sum_program(dtype), "sum_over_peers")
        self._own, self.handle = gpu.new_shared_memory(_HEADER_BYTES + 2 * self.capacity * dtype.size)
        self._aborted = gpu.new_host_word()

    def open(self, handles: Sequence[str]) -> None:
        regions = [
            self._own if rank == self._rank else self._gpu.open_shared_memory(handle)
            for rank, handle in enumerate(handles)
        ]
        self._addresses = torch.tensor([*regions, self._aborted.data_ptr()], device=self._gpu.place)

    def takes(self, x: Tensor) -> bool:
        return x.dtype is self._element and x.numel() <= self.capacity and x.numel() % 4 == 0

    def sum(self, x: Tensor) -> None:
        self._kernel(
            min(PEER_BLOCKS, ceil_div(x.numel(), 4 * _THREADS)),
            _THREADS,
            x=x,
            addresses=self._addresses,
            rank=self._rank,
            ranks=self._ranks,
            size=x.numel(),
            capacity=self.capacity,
        )

    def sum_now(self, values: NDArray[np.float32]) -> NDArray[np.float32]:
        self.sum(x := torch.from_numpy(values).to(self._gpu.place, self._element))
        return x.float().cpu().numpy()

    def abort(self) -> None:
        self._aborted.fill_(1)
