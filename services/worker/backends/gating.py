"""How a gated MLP joins its two products. One formula covers every family, so the kernels need no branch."""

import math
from typing import NamedTuple


class Gating(NamedTuple):
    """g * sigmoid(g * (slope + cubic * g * g)) * (u + shift), with the gate g at most `limit`, and u within it."""

    slope: float = 1.0
    cubic: float = 0.0
    limit: float = math.inf
    shift: float = 0.0


SILU = Gating()
GELU_TANH = Gating(math.sqrt(8 / math.pi), 0.044715 * math.sqrt(8 / math.pi))  # (1 + tanh(z)) / 2 is sigmoid(2z).
