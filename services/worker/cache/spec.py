"""What a layer asks of the KV cache."""

from typing import NamedTuple

BLOCK_SIZE = 16  # Tokens.
LARGEST_FP8 = 448.0  # Of e4m3. Anything larger is stored as this.


class CacheSpec(NamedTuple):
    """One attention layer's keys and values, on one rank."""

    kv_heads: int
    head_size: int
    window: int = 0  # How many positions a token sees, itself included, or 0 for all.
    group: int = 0  # Whose block table it uses. The memory plan sets this.
    is_latent: bool = False  # It holds only keys, whose first columns serve as the values.
    is_fp8: bool = False

    @property
    def block_shape(self) -> tuple[int, ...]:
        return 1 if self.is_latent else 2, self.kv_heads, BLOCK_SIZE, self.head_size

    def block_bytes(self, element_bytes: int = 2) -> int:
        """With no padding. `element_bytes` is that of the back end's unquantized cache."""
        halves, heads, tokens, size = self.block_shape
        return halves * heads * tokens * size * (1 if self.is_fp8 else element_bytes)
