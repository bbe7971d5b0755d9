"""What a model's step exchanges with other ranks, made of collectives.

A sum over ranks must not depend on the batch. The libraries choose their order by a message's size, which is harmless
for two ranks, since addition commutes. For more, the addends travel whole and are added in rank order.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...common.lifecycle.heartbeat import Heart
from ...common.units import ceil_div, round_up
from ..backends.cpu.peer_sum import CpuPeerSum
from ..backends.interface import Backend
from ..backends.ops import Activations
from ..backends.peer_sum import PeerSum
from .collectives.interface import Collectives, Muted
from .layout import split_width
from .membership.member import PeerLost

# Up to this many bytes over all ranks, one round with every rank's whole tensor beats two rounds with slices.
_SMALL_BYTES = 512 << 10
_TEST_ELEMENTS = (8, _SMALL_BYTES)
_WARMING_ELEMENTS = [1 << bits for bits in range(12, 28, 2)]


class Communicator:
    """But for `all_reduce`, its methods take a back end's activations as arrays or tensors. All work in place."""

    def __init__(self, stage: Collectives, pipeline: Collectives, backend: Backend, reproducible: bool) -> None:
        """`stage` has this stage's ranks, and `pipeline` has the rank with this one's place in every stage."""
        self._stage, self._pipeline, self._backend = stage, pipeline, backend
        self._real = (stage, pipeline)
        self.in_rank_order = reproducible and stage.size > 2
        self.peers: PeerSum | None = None  # Once it has passed its probe.
        self._is_aborted = False

    @contextlib.contextmanager
    def muted(self) -> Iterator[None]:
        self._stage, self._pipeline = (Muted(each.rank, each.size) for each in self._real)
        peers, self.peers = self.peers, None
        try:
            yield
        finally:
            (self._stage, self._pipeline), self.peers = self._real, peers

    def check(self) -> None:
        for collectives in self._real:
            collectives.check()
        if self._is_aborted and self.peers:
            raise PeerLost("a sum over shared memory was cut short by another rank's error")

    def abort(self) -> None:
        self._is_aborted = True
        if self.peers:
            self.peers.abort()
        for collectives in self._real:
            collectives.abort()

    def all_reduce(self, x: Activations, is_exact: bool = False) -> None:
        """An op of the step. `is_exact` says that all ranks but one have zero, so that the order does not matter."""
        if self.peers and self.peers.takes(x):
            self.peers.sum(x)
        else:
            self._backend.between_ranks(self.merge if is_exact else self.sum, x)

    def sum(self, rows: Any) -> None:
        with _flat(rows) as x:
            if not self.in_rank_order:
                self._stage.all_reduce(x)
            elif x.nbytes * self._stage.size <= _SMALL_BYTES:
                self._stage.all_gather(parts := x.new_empty((self._stage.size, len(x))), x)
                self._backend.sum_parts(parts, x)
            else:
                self._sum_by_slices(x)

    def merge(self, rows: Any) -> None:
        with _flat(rows) as x:
            self._stage.all_reduce(x)

    def send_to_next_stage(self, residual: Any, x: Any = None) -> None:
        """The sum is the one that the next layer's norm would make, so a pipeline changes no bit."""
        rows = torch.as_tensor(residual)
        rows = rows.clone(memory_format=torch.contiguous_format) if x is None else rows + torch.as_tensor(x)
        self._pipeline.exchange([(self._pipeline.rank + 1, rows)], [])

    def receive_from_previous_stage(self, residual: Any) -> None:
        with _flat(residual) as x:
            self._pipeline.exchange([], [(self._pipeline.rank - 1, x)])

    def gather_logits(self, own: Any, whole: Any = None) -> None:
        """To the stage's first rank, which alone has `whole`."""
        if isinstance(self.peers, CpuPeerSum) and len(own):
            parts = self.peers.gather(own.view(np.int32).ravel(), is_wanted=whole is not None)
            self.check()
            if whole is not None:
                np.concatenate([part.view(np.float32).reshape(len(own), -1) for part in parts], axis=1, out=whole)
            return
        own = torch.as_tensor(own)
        if len(own) and whole is None:
            self._stage.exchange([(0, own.contiguous())], [])
        elif len(own):
            widths = split_width(whole.shape[1], self._stage.size)
            others = [(other, own.new_empty((len(own), len(widths[other])))) for other in self._stage.others]
            self._stage.exchange([], others)
            torch.cat([own, *(logits for _, logits in others)], dim=1, out=torch.as_tensor(whole))

    def share_tokens(self, tokens: Any) -> None:
        """From the stage's first rank."""
        if isinstance(self.peers, CpuPeerSum):
            parts = self.peers.gather(tokens, is_wanted=True)
            self.check()
            tokens[:] = parts[0]
            return
        x, stage = torch.as_tensor(tokens), self._stage
        stage.exchange([], [(0, x)]) if stage.rank else stage.exchange([(other, x) for other in stage.others], [])

    def probe(self, place: torch.device, heart: Heart) -> None:
        """Use every link, small and large, and check what arrives. NCCL also takes its memory on first use."""
        stage, pipeline = self._real

        def expect(arrived: list[Tensor], expected: list[Tensor]) -> None:
            with heart.waiting():
                right = all(map(torch.equal, arrived, expected))
            self.check()
            if not right:
                raise PeerLost("a test exchange delivered wrong values")

        for count in _TEST_ELEMENTS:
            pattern = torch.arange(count, dtype=torch.float32, device=place) % 251
            if stage.size > 1:
                expected = pattern + torch.arange(stage.size, device=place)[:, None]
                own, gathered, received = expected[stage.rank].clone(), expected * 0, expected * 0
                stage.all_gather(gathered, own)
                stage.exchange([(other, own) for other in stage.others], [(i, received[i]) for i in stage.others])
                received[stage.rank] = own
                stage.all_reduce(own)
                expect([gathered, received, own], [expected, expected, expected.sum(0)])
            if pipeline.rank > 0:
                self.receive_from_previous_stage(received := torch.zeros_like(pattern))
                expect([received], [2 * pattern])
            if pipeline.rank < pipeline.size - 1:
                self.send_to_next_stage(pattern, pattern)
        # NCCL picks an algorithm by the size, and sets each up only when it is first picked.
        for count in _WARMING_ELEMENTS if place.type == "cuda" and stage.size > 1 else ():
            whole = torch.zeros((stage.size, count // stage.size), dtype=torch.bfloat16, device=place)
            stage.all_gather(whole, whole[0].clone())
            stage.all_reduce(whole)
            expect([whole], [torch.zeros_like(whole)])

    def _sum_by_slices(self, x: Tensor) -> None:
        """Each rank sums one slice. That moves as many bytes as a ring does."""
        stage = self._stage
        width = round_up(ceil_div(len(x), stage.size), 8)
        padding = stage.size * width - len(x)
        slices = (torch.cat([x, x.new_zeros(padding)]) if padding else x).view(stage.size, width)
        parts, summed = torch.empty_like(slices), x.new_empty(width)
        parts[stage.rank].copy_(slices[stage.rank])
        stage.exchange([(i, slices[i]) for i in stage.others], [(i, parts[i]) for i in stage.others])
        self._backend.sum_parts(parts, summed)
        stage.all_gather(slices, summed)
        if padding:
            x.copy_(slices.view(-1)[: len(x)])


@contextlib.contextmanager
def _flat(rows: Any) -> Iterator[Tensor]:
    """The cpu back end's rows have gaps between them, so they go through a copy."""
    rows = torch.as_tensor(rows)
    packed = rows.contiguous()
    yield packed.view(-1)
    if packed is not rows:
        rows.copy_(packed)
