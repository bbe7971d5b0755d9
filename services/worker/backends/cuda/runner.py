"""Runs steps on the GPU, two at a time, and replays a graph for those that only decode."""

import bisect
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ...engine.step import Features, Step
from ..interface import Role, StepLimits
from ..reference.runner import TorchBatch, TorchRunner
from ..step_arrays import StepArrays, flatten_step
from .attention_work import array_sizes, most_parts, plan_attention
from .gpu import Gpu

_GRAPH_SIZES = (1, 2, 4, 8, *range(16, 256, 16), *range(256, 513, 32))


@dataclass(frozen=True)
class CudaBatch(TorchBatch):
    """In a graph the rows are padded, with slots of -1, and the three counts are only upper bounds."""

    narrow: Tensor  # As in AttentionWork.
    wide: Tensor
    first_parts: Tensor
    narrow_items: int
    wide_items: int
    parts: int
    logits: Tensor  # Room for them. All graphs write to the same.


class CudaRunner(TorchRunner):
    def __init__(
        self,
        gpu: Gpu,
        forward: Callable[[TorchBatch], Tensor],
        sample: Callable[[Tensor, TorchBatch], Tensor],
        limits: StepLimits,
        graphs: bool,
        role: Role = Role(),  # noqa: B008
    ) -> None:
        super().__init__(gpu, forward, sample, limits, role, array_sizes(limits))
        # The next step is scheduled and launched while this one runs, unless its exchanges wait on the host.
        self.depth = 2 if role.on_stream else 1
        most = min(limits.sequences, limits.tokens)
        self._logits = torch.empty(
            (most, limits.layout.vocab_size * role.samples), dtype=torch.float32, device=gpu.place
        )
        most = min(most, _GRAPH_SIZES[-1])
        self.graph_sizes = [*(size for size in _GRAPH_SIZES if size < most), most] if graphs else []
        self._words["slots"].fill_(-1)  # The warm-up before a capture must touch no sequence.
        self._words["first_parts"].fill_(-1)
        works = [functools.partial(forward, self._graph_batch(size)) for size in reversed(self.graph_sizes)]
        self._replays = gpu.capture(works)[::-1] if graphs else []

    def feed(self, step: Step) -> tuple[Tensor, TorchBatch]:
        host = flatten_step(step)
        tokens, work = len(host.slots), plan_attention(host)
        graph = bisect.bisect_left(self.graph_sizes, tokens)
        decodes = len(host.sampled_rows) == tokens and not (work.wide[0] or step.features)
        replays = decodes and graph < len(self.graph_sizes)
        rows = np.zeros((3, self.graph_sizes[graph] if replays else tokens), np.int32)
        rows[:2, tokens:] = -1
        rows[:, :tokens] = work.first_parts, host.slots, host.positions
        for name, values in (("narrow", work.narrow), ("wide", work.wide), ("first_parts", rows[0])):
            self._words.write(name, values)
        self._write(step, rows[1], rows[2], np.arange(rows.shape[1], dtype=np.int32) if replays else host.sampled_rows)
        batch = self._batch(host, int(work.narrow[0]), int(work.wide[0]), work.parts, step.features)
        if not replays:
            return self._forward(batch), batch
        self._replays[graph]()
        return batch.logits, batch

    def _graph_batch(self, size: int) -> CudaBatch:
        parts, rows = most_parts(size, self._layout.max_model_len), np.zeros(size, np.int32)
        return self._batch(StepArrays(rows, rows, rows, rows), size + parts, 0, parts)

    def _batch(
        self, host: StepArrays, narrow_items: int, wide_items: int, parts: int, features: Sequence[Features] = ()
    ) -> CudaBatch:
        tokens, sampled, words = len(host.slots), len(host.sampled_rows), self._words
        return CudaBatch(
            *(self._table, self._layout, *self._rows(tokens, sampled), host),
            *(words["narrow"], words["wide"], words["first_parts"], narrow_items, wide_items, parts),
            logits=self._logits[:sampled],
            features=features,
        )
