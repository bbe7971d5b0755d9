"""The KV cache on torch's tensors, which the CUDA kernels read too."""

import bisect
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...cache.spec import BLOCK_SIZE, LARGEST_FP8, CacheSpec
from ..cache_layout import spans_in_block

FP8 = torch.float8_e4m3fn


class TorchCache(NamedTuple):
    """One layer's. `scales` are as in `AttentionParams`."""

    # [blocks, key or value, KV heads, BLOCK_SIZE, head size], and only keys if it is latent.
    # A state's is [blocks, floats].
    pages: Tensor
    group: int = 0

    @property
    def is_fp8(self) -> bool:
        return self.pages.dtype is FP8

    def write(self, blocks: Tensor, positions: Tensor, rows: Tensor, scales: Tensor | None) -> None:
        """`rows` is [tokens, key or value, KV heads, head size], in float32."""
        if self.is_fp8:
            rows = (rows / self._per_head(scales)).nan_to_num(LARGEST_FP8)
        limit = torch.finfo(self.pages.dtype).max
        rounded = rows.clamp(-limit, limit).to(self.pages.dtype)
        self._indexable[blocks, :, :, positions % BLOCK_SIZE] = rounded.view(self._indexable.dtype)

    def read(self, blocks: Tensor, positions: Tensor, scales: Tensor | None) -> Tensor:
        rows = self._indexable[blocks, :, :, positions % BLOCK_SIZE].view(self.pages.dtype)
        return rows.float() * self._per_head(scales) if self.is_fp8 else rows

    @property
    def _indexable(self) -> Tensor:
        return self.pages.view(torch.uint8) if self.is_fp8 else self.pages

    def _per_head(self, scales: Tensor | None) -> Tensor | float:
        return 1.0 if scales is None else scales.view(2, -1, 1)[: self.pages.shape[1]]


def new_torch_cache(
    specs: Sequence[CacheSpec], blocks: int, dtype: torch.dtype, place: torch.device
) -> list[TorchCache]:
    """A block is cut wherever no layer straddles the cut, and each cut of all the blocks is stored together.

    With layers of one size, that keeps a layer's blocks side by side, so its attention touches few memory pages.
    """
    spans, cuts = _layout(specs, dtype)
    memory = torch.empty(blocks * cuts[-1], dtype=torch.uint8, device=place)

    def cache_of(spec: CacheSpec, span: range) -> TorchCache:
        index = bisect.bisect_right(cuts, span.start)
        start, stop = cuts[index - 1], cuts[index]
        own = memory[blocks * start : blocks * stop].view(blocks, -1)[:, span.start - start : span.stop - start]
        return TorchCache(
            own.view(torch.float32 if spec.state_floats else FP8 if spec.is_fp8 else dtype).unflatten(
                1, spec.block_shape
            ),
            spec.group,
        )

    return [cache_of(spec, span) for spec, span in zip(specs, spans, strict=True)]


def stripes_of(caches: Sequence[TorchCache], specs: Sequence[CacheSpec], dtype: torch.dtype) -> list[Tensor]:
    """All of their memory, as [blocks, cuts, bytes] for each run of equal cuts."""
    if not caches:
        return []
    pages, cuts, stripes, start = caches[0].pages, _layout(specs, dtype)[1], [], 0
    memory = torch.empty(0, dtype=torch.uint8, device=pages.device).set_(pages.untyped_storage())
    for size, run in itertools.groupby(end - first for first, end in itertools.pairwise(cuts)):
        stop = start + len(list(run)) * len(pages) * size
        stripes.append(memory[start:stop].view(-1, len(pages), size).transpose(0, 1))
        start = stop
    return stripes


def _layout(specs: Sequence[CacheSpec], dtype: torch.dtype) -> tuple[list[range], list[int]]:
    """Each layer's bytes within a block, and the cuts."""
    spans = spans_in_block(specs, lambda spec: spec.block_bytes(dtype.itemsize))
    ends = sorted({span.stop for span in spans})
    return spans, [0, *(end for end in ends if not any(span.start < end < span.stop for span in spans))]
