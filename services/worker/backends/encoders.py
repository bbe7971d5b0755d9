"""The operands of the ops that encoders and pooled heads have."""

import enum
from dataclasses import dataclass
from typing import Any

FARTHEST_BUCKET = 128  # A key that is further from its query has the bucket of this distance.


class PoolingType(enum.IntEnum):
    """How a sequence's rows become one. The names are vLLM's."""

    CLS = 0
    LAST = 1
    MEAN = 2
    MAX = 3


@dataclass(frozen=True)
class EncoderAttention:
    """Each token sees its whole sequence. A row of the fused projection has all queries, then keys, then values."""

    heads: int
    head_size: int
    reach: int = 0  # If not 0, a token sees only this many positions to either side.
    # With relative positions, a score gets biases[bucket, head]. `buckets` has the bucket of each distance from the
    # query to the key, from -FARTHEST_BUCKET on.
    biases: Any = None
    buckets: Any = None
