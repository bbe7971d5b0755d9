"""The sizes that steps are padded to. Graphs are captured for the smaller ones, and cuBLAS is checked at the larger."""

import bisect
from collections.abc import Sequence

MOST_IN_A_GRAPH = 512
_GRAPH_SIZES = (1, 2, 4, 8, *range(16, 256, 16), *range(256, MOST_IN_A_GRAPH + 1, 32))
_LARGE_STRIDE = 128  # A product's tiles are this tall, so the padding costs it nothing.


def padded_sizes(most: int) -> list[int]:
    sizes = (*_GRAPH_SIZES, *range(MOST_IN_A_GRAPH + _LARGE_STRIDE, most, _LARGE_STRIDE))
    return [*(size for size in sizes if size < most), most]


def pad(rows: int, sizes: Sequence[int]) -> int:
    """The first size that holds them. If none does, they stay as they are."""
    index = bisect.bisect_left(sizes, rows)
    return sizes[index] if rows and index < len(sizes) else rows
