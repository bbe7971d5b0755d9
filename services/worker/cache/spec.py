"""What a layer asks of the KV cache."""

import math
from typing import NamedTuple

from ...common.units import ceil_div

BLOCK_SIZE = 16  # Tokens.
STATE_UNIT = 32  # Floats. A recurrent state is cut only between these.
LARGEST_FP8 = 448.0  # Of e4m3. Anything larger is stored as this.


class CacheSpec(NamedTuple):
    """One attention layer's keys and values, or one part of a recurrent state, on one rank."""

    kv_heads: int
    head_size: int
    window: int = 0  # How many positions a token sees, itself included, or 0 for all.
    group: int = 0  # Whose block table it uses. The memory plan sets this.
    is_latent: bool = False  # It holds only keys, whose first columns serve as the values.
    is_fp8: bool = False
    state_floats: int = 0  # For each sequence.
    state_blocks: int = 1  # They are dealt to so many blocks. The memory plan sets this.

    @property
    def block_shape(self) -> tuple[int, ...]:
        if self.state_floats:
            return (ceil_div(self.state_floats, self.state_blocks * STATE_UNIT) * STATE_UNIT,)
        return 1 if self.is_latent else 2, self.kv_heads, BLOCK_SIZE, self.head_size

    def block_bytes(self, element_bytes: int = 2) -> int:
        """With no padding. `element_bytes` is that of the back end's unquantized cache."""
        return math.prod(self.block_shape) * (4 if self.state_floats else 1 if self.is_fp8 else element_bytes)
