"""Sets up the sum over shared memory, and checks it. Either all ranks use it, or none does."""

import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from ...common.errors import brief
from ...common.lifecycle.heartbeat import Heart
from ..backends.interface import Backend
from ..backends.peer_sum import PeerSum
from .layout import Layout

SECONDS_FOR_THE_PROBE = 5
_ROUNDS = 3  # Enough to use each buffer again.

Gather = Callable[[Any], list[Any]]


def open_peer_sum(backend: Backend, layout: Layout, rank: int, gather: Gather, heart: Heart) -> PeerSum | None:
    """None if some rank's back end has none. If it fails on any rank, every rank raises OSError."""
    stage = layout.in_stage(rank // layout.tp_size)

    def together(step: Callable[[], Any]) -> Any:
        try:
            result, failure = step(), ""
        except OSError as error:
            result, failure = None, f"on {layout.name(rank)}, {brief(error)}"
        if first := next(filter(None, gather(failure)), None):
            raise OSError(first)
        return result

    peers: PeerSum | None = together(lambda: backend.new_peer_sum(stage.index(rank), len(stage), heart))
    handles = gather(peers and peers.handle)
    if not (peers and all(handles)):
        return None
    together(lambda: peers.open([handles[each] for each in stage]))
    together(lambda: _probe(peers, stage.index(rank), len(stage), heart))
    return peers


def _probe(peers: PeerSum, rank: int, ranks: int, heart: Heart) -> None:
    """The numbers are so small that every type holds their sums exactly."""
    deadline = threading.Timer(SECONDS_FOR_THE_PROBE, peers.abort)
    deadline.start()
    are_right = []  # A rank that stopped at its first wrong sum would leave the others waiting.
    for turn, count in enumerate([8, peers.capacity] * _ROUNDS):
        every = ((np.arange(count) + turn + 3 * np.arange(ranks)[:, None]) % 13).astype(np.float32)
        with heart.waiting():
            are_right.append(np.array_equal(peers.sum_now(every[rank]), every.sum(0)))
    is_late = deadline.finished.is_set()
    deadline.cancel()
    if is_late or not all(are_right):
        raise OSError("a test sum did not end" if is_late else "a test sum gave wrong values")
