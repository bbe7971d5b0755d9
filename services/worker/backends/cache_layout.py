"""Where each layer's keys and values lie within a block of the KV cache.

A block belongs to one group of layers at a time, so the groups all start at 0, and overlap.
"""

from collections import Counter
from collections.abc import Callable, Sequence

from ..cache.spec import CacheSpec


def spans_in_block(specs: Sequence[CacheSpec], size_of: Callable[[CacheSpec], int]) -> list[range]:
    ends: Counter[int] = Counter()
    spans = []
    for spec in specs:
        spans.append(range(ends[spec.group], ends[spec.group] + size_of(spec)))
        ends[spec.group] = spans[-1].stop
    return spans


def unpadded_block_bytes(specs: Sequence[CacheSpec], element_bytes: int) -> int:
    """As on torch's tensors."""
    spans = spans_in_block(specs, lambda spec: spec.block_bytes(element_bytes))
    return max((span.stop for span in spans), default=1)  # A pipeline stage may have only MLPs.
