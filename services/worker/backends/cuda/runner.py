"""Runs steps on the GPU, two at a time. Those of up to 512 tokens replay graphs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...engine.step import Features, Step
from ..image_rows import AHEAD
from ..interface import Role, StepLimits
from ..reference.runner import TorchBatch, TorchRunner
from ..step_arrays import StepArrays, flatten_step
from .attention_work import Appetites, array_sizes, most_parts, plan_attention
from .batch import AttentionLists, CudaBatch
from .gpu import Gpu
from .graphs import StepGraphs
from .padding import MOST_IN_A_GRAPH, pad, padded_sizes

_LISTS = ("narrow", "wide", "merges")


class CudaRunner(TorchRunner):
    def __init__(
        self,
        gpu: Gpu,
        forward: Callable[[TorchBatch], Tensor],
        sample: Callable[[Tensor, TorchBatch], Tensor],
        limits: StepLimits,
        appetites: Appetites,
        graphs: bool,
        role: Role = Role(),  # noqa: B008
    ) -> None:
        arrays = array_sizes(limits) | {"feature_rows": 3 + limits.tokens, "bounds": 1 + limits.sequences}
        super().__init__(gpu, forward, sample, limits, role, arrays)
        # The next step is scheduled and launched while this one runs, unless its exchanges wait on the host.
        self.depth, self._appetites = 2 if role.on_stream else 1, appetites
        shape = (
            min(limits.sequences, limits.tokens),
            limits.layout.pooled_width or limits.layout.vocab_size * role.samples,
        )
        self._logits = torch.empty(shape, dtype=torch.float32, device=gpu.place)
        self._features: Tensor | None = None
        self._words["slots"].fill_(-1)  # The warm-up before a capture must touch no sequence.
        self._sizes = padded_sizes(limits.tokens) if graphs else []  # Only our own kernels can skip padding.
        self.graphs = StepGraphs(gpu, forward, self._graph_batch, limits) if graphs else None
        self._adapter_graphs = None
        if graphs and limits.has_adapters:
            self._adapter_graphs = StepGraphs(gpu, forward, partial(self._graph_batch, has_adapters=True), limits)

    def feed(self, step: Step) -> tuple[Tensor, TorchBatch]:
        host = flatten_step(step)
        image_rows = self._write_image_rows(step)
        sees_ahead = (
            image_rows[: len(host.slots), AHEAD] > 0 if image_rows is not None and image_rows[:, AHEAD].any() else None
        )
        work, size = plan_attention(host, self._appetites, sees_ahead), pad(len(host.slots), self._sizes)
        graphs = None if size > MOST_IN_A_GRAPH else self._adapter_graphs if step.has_adapters else self.graphs
        sampled = len(host.sampled_rows)
        for name, words in zip(_LISTS, work[:-1], strict=True):
            self._words.write(name, words)
        self._write_features(step.features, size)
        if self._layout.state_blocks:
            most = min(size + 1, len(self._words["bounds"]))
            self._words.write("bounds", _padded(host.sequence_starts, most, len(host.slots)))
        sampled_rows = (
            _padded(host.sampled_rows, pad(sampled, graphs.sampled_sizes), 0) if graphs else host.sampled_rows
        )
        self._write(step, _padded(host.slots, size, -1), _padded(host.positions, size, 0), sampled_rows)

        narrow, wide, merges = (self._words[name] if getattr(work, name)[0] else None for name in _LISTS)
        if (step.admissions and len(step.slots) > 1) or sees_ahead is not None:
            # A new sequence may share a block that another fills in this very step, so all keys must be stored before
            # any is read. Beside the wide kernel they are, even if it has nothing to do. So it is with whole images.
            wide = self._words["wide"]
        batch = self._batch(host, size, sampled, AttentionLists(narrow, wide, merges, work.parts), step.features)
        if not graphs:
            return self._forward(replace(batch, has_adapters=step.has_adapters)), batch
        graphs.replay(size, sampled, needs_wide=wide is not None)
        return batch.logits, batch

    def _write_features(self, features: Sequence[Features], size: int) -> None:
        words = np.zeros(3 + size * bool(features), np.int32)
        self._features = None
        if features:
            rows = np.concatenate([np.arange(row, row + len(values)) for row, values in features])
            self._features = self._device.upload(np.concatenate([each for _, each in features]).view(np.int32).ravel())
            words[:2].view(np.int64)[0], words[2], words[3:] = (
                self._features.data_ptr(),
                features[0].values.shape[1],
                -1,
            )
            words[3 + rows] = np.arange(len(rows))
        self._words.write("feature_rows", words)

    def _graph_batch(self, size: int, sampled: int, is_wide: bool, has_adapters: bool = False) -> CudaBatch:
        parts, words, nothing = most_parts(size, self._layout.max_model_len), self._words, np.zeros(0, np.int32)
        wide, merges = words["wide"] if is_wide else None, words["merges"] if is_wide and parts else None
        host = StepArrays(nothing, nothing, nothing, nothing)
        batch = self._batch(host, size, sampled, AttentionLists(words["narrow"], wide, merges, parts))
        return replace(batch, has_adapters=has_adapters)

    def _batch(
        self, host: StepArrays, size: int, sampled: int, lists: AttentionLists, features: Sequence[Features] = ()
    ) -> CudaBatch:
        common = self._table, self._layout, *self._rows(size, sampled), host
        bounds = self._words["bounds"][: len(host.sequence_starts) or size + 1]
        return CudaBatch(
            *common,
            lists,
            self._words["feature_rows"],
            self._logits[:sampled],
            bounds,
            image_rows=self._image_rows,
            features=features,
        )


def _padded(values: NDArray[np.int32], size: int, filler: int) -> NDArray[np.int32]:
    padded = np.full(size, filler, np.int32)
    padded[: len(values)] = values
    return padded
