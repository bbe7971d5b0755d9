"""The CUDA graphs of a model's steps.

A step replays two. The first runs the layers on its tokens, and the second runs the head on the rows that sample. So
each is padded on its own, and a prompt's 500 tokens do not pay for 500 rows of logits.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from ..interface import StepLimits
from ..ops import Head
from .batch import CudaBatch
from .gpu import Gpu, Work
from .padding import MOST_IN_A_GRAPH, pad, padded_sizes

# Given the rows, the rows that sample, and whether it has the wide kernel's attention.
MakeBatch = Callable[[int, int, bool], CudaBatch]


class StepGraphs:
    """Every rank captures the same ones in the same order, since warming them up exchanges data."""

    def __init__(
        self, gpu: Gpu, forward: Callable[[CudaBatch], Tensor], make_batch: MakeBatch, limits: StepLimits
    ) -> None:
        self.sizes = padded_sizes(min(limits.tokens, MOST_IN_A_GRAPH))
        self.sampled_sizes = padded_sizes(min(limits.sequences, self.sizes[-1]))
        self._head: Callable[[CudaBatch], Tensor] | None = None  # A pipeline's earlier stages have none.
        self._hidden: Tensor | None = None  # Where the first graph leaves its result for the second.

        def run_layers(size: int, is_wide: bool) -> None:
            forward(replace(make_batch(size, 0, is_wide), defer_head=self._keep))

        # Steps that only decode have leaner graphs, without the wide kernel. One token never needs it.
        most_decoding = pad(self.sampled_sizes[-1], self.sizes)
        kinds = [(size, True) for size in self.sizes[1:]] + [
            (size, False) for size in self.sizes if size <= most_decoding
        ]
        kinds.sort(reverse=True)
        replays = gpu.capture([functools.partial(run_layers, *kind) for kind in kinds])
        self._layers, self._heads = dict(zip(kinds, replays, strict=True)), dict[int, Work]()
        if self._head:
            sizes = self.sampled_sizes[::-1]
            works = [functools.partial(self._head, make_batch(self.sizes[-1], size, False)) for size in sizes]
            self._heads = dict(zip(sizes, gpu.capture(works), strict=True))

    def replay(self, size: int, sampled: int, needs_wide: bool) -> None:
        """`size` is one of `sizes`."""
        self._layers[size, needs_wide or (size, False) not in self._layers]()
        if sampled and self._heads:
            self._heads[pad(sampled, self.sampled_sizes)]()

    def _keep(self, head: Head, x: Tensor) -> None:
        if self._hidden is None:
            self._hidden = x.new_zeros((self.sizes[-1], x.shape[1]))
        self._hidden[: len(x)].copy_(x)
        self._head = functools.partial(head, self._hidden)
