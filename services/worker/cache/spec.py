"""What a layer asks of the KV cache."""

from typing import NamedTuple

BLOCK_SIZE = 16  # Tokens.


class CacheSpec(NamedTuple):
    """One attention layer's keys and values, on one rank."""

    kv_heads: int
    head_size: int
    window: int = 0  # How many positions a token sees, itself included, or 0 for all.
    group: int = 0  # Whose block table it uses. The memory plan sets this.

    @property
    def block_elements(self) -> int:
        return 2 * self.kv_heads * BLOCK_SIZE * self.head_size
