"""Collectives by torch.distributed: gloo, for the CPU and through the host for any GPU, and RCCL on ROCm."""

import contextlib
import datetime
import os
import socket
from collections.abc import Iterator, Sequence
from typing import Any

import psutil
from torch import Tensor, distributed

from ....common.errors import brief
from ....common.lifecycle.heartbeat import Heart
from ..membership.member import Member, PeerLost
from .interface import Collectives, Transfers

_NEVER = datetime.timedelta(days=365)  # The group detects hangs itself, and can tell which rank is at fault.


class _Store(distributed.Store):  # type: ignore[name-defined, misc]
    def __init__(self, member: Member) -> None:
        super().__init__()
        self._member = member

    def set(self, key: str, value: Any) -> None:
        self._member.put(f"torch/{key}", value.encode() if isinstance(value, str) else bytes(value))

    def get(self, key: str) -> bytes:
        return self._member.get(f"torch/{key}")

    def check(self, keys: list[str]) -> bool:
        """torch's NCCL monitor asks whether a rank wants a debugging dump. None does."""
        return False

    def wait(self, keys: list[str], timeout: Any = None) -> None:
        for key in keys:
            self.get(key)


class TorchWorld:
    """All the ranks. `backend` is torch's name: gloo, or nccl, which on ROCm is RCCL."""

    def __init__(self, member: Member, backend: str, rank: int, ranks: int, own_address: str) -> None:
        self._heart, self._rank, self._staged = member.heart, rank, backend == "gloo"
        # Left to itself, gloo listens where the host's name resolves, which other machines often cannot reach.
        if interface := _interface_of(own_address):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        self._store = _Store(member)  # torch does not keep its Python half alive.
        with _exchanging(self._heart):
            distributed.init_process_group(backend, store=self._store, rank=rank, world_size=ranks, timeout=_NEVER)

    def split(self, sets: Sequence[Sequence[int]]) -> Collectives:
        """Every rank must pass all the sets. It gets the collectives of the one that it belongs to."""
        with _exchanging(self._heart):
            groups = [distributed.new_group(list(ranks), timeout=_NEVER) for ranks in sets]
        ranks, group = next(pair for pair in zip(sets, groups, strict=True) if self._rank in pair[0])
        return (GlooCollectives if self._staged else RcclCollectives)(self._heart, group, ranks, self._rank)


class RcclCollectives(Collectives):
    def __init__(self, heart: Heart, group: Any, ranks: Sequence[int], rank: int) -> None:
        super().__init__(ranks.index(rank), len(ranks))
        self._heart, self._group, self._ranks = heart, group, ranks

    def all_reduce(self, x: Tensor) -> None:
        with _exchanging(self._heart):
            distributed.all_reduce(x, group=self._group)

    def exchange(self, sends: Transfers, receives: Transfers) -> None:
        calls = [(distributed.isend, *each) for each in sends] + [(distributed.irecv, *each) for each in receives]
        transfers = [distributed.P2POp(call, tensor, self._ranks[other], self._group) for call, other, tensor in calls]
        with _exchanging(self._heart):
            for work in distributed.batch_isend_irecv(transfers):
                work.wait()


class GlooCollectives(RcclCollectives):
    _sending: Sequence[Any] = ()

    def all_reduce(self, x: Tensor) -> None:
        on_host = x.cpu()
        super().all_reduce(on_host)
        x.copy_(on_host)

    def exchange(self, sends: Transfers, receives: Transfers) -> None:
        """A gloo send completes only once it is received. So we send a copy, and wait for it in the next call."""
        copies = {id(tensor): tensor.to("cpu", copy=True) for _, tensor in sends}
        on_host = [tensor if tensor.is_cpu else tensor.new_empty(tensor.shape, device="cpu") for _, tensor in receives]
        with _exchanging(self._heart):
            arriving = [self._group.recv([to], other, 0) for (other, _), to in zip(receives, on_host, strict=True)]
            earlier = self._sending
            self._sending = [self._group.send([copies[id(tensor)]], other, 0) for other, tensor in sends]
            for work in (*earlier, *arriving):
                work.wait()
        for (_, tensor), arrived in zip(receives, on_host, strict=True):
            tensor.copy_(arrived)


@contextlib.contextmanager
def _exchanging(heart: Heart) -> Iterator[None]:
    try:
        with heart.waiting():
            yield
    except RuntimeError as error:
        raise PeerLost(f"torch.distributed failed: {brief(error)}") from None


def _interface_of(address: str) -> str | None:
    for name, entries in psutil.net_if_addrs().items():
        if any(each.family in (socket.AF_INET, socket.AF_INET6) and each.address == address for each in entries):
            return str(name)
    return None
