"""The KV cache on torch's tensors, which the CUDA kernels read too."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...cache.spec import BLOCK_SIZE, CacheSpec
from ..cache_layout import spans_in_block


class TorchCache(NamedTuple):
    """One layer's."""

    pages: Tensor  # [blocks, key or value, KV heads, BLOCK_SIZE, head size]. Each block is contiguous.
    group: int = 0


def new_torch_cache(
    specs: Sequence[CacheSpec], blocks: int, dtype: torch.dtype, place: torch.device
) -> list[TorchCache]:
    """A block is cut wherever no layer straddles the cut, and each cut of all the blocks is stored together.

    With layers of one size, that keeps a layer's blocks side by side, so its attention touches few memory pages.
    """
    spans = spans_in_block(specs, lambda spec: spec.block_elements)
    ends = sorted({span.stop for span in spans})
    cuts = [0, *(end for end in ends if not any(span.start < end < span.stop for span in spans))]
    memory = torch.empty(blocks * cuts[-1], dtype=dtype, device=place)

    def cache_of(spec: CacheSpec, span: range) -> TorchCache:
        index = bisect.bisect_right(cuts, span.start)
        start, stop = cuts[index - 1], cuts[index]
        own = memory[blocks * start : blocks * stop].view(blocks, -1)[:, span.start - start : span.stop - start]
        return TorchCache(own.unflatten(1, (2, spec.kv_heads, BLOCK_SIZE, spec.head_size)), spec.group)

    return [cache_of(spec, span) for spec, span in zip(specs, spans, strict=True)]
