"""What the recurrent layers' ops take.

Every token updates a state by the same float32 arithmetic, whether it is decoded or prefilled. So a state's bits
depend on its tokens alone. A state is held in units of 32 floats, which are dealt to its blocks in equal runs.
"""

from dataclasses import dataclass
from typing import Any

from ...common.units import round_up
from ..cache.spec import STATE_UNIT

HISTORY = 3  # How many earlier inputs a convolution keeps. As in slot_table.h.
UNIT_LENGTH_EPS = 1e-6


@dataclass(frozen=True)
class Convolution:
    """A causal one, over each of a row's first columns apart. Its state has [units of channels, age, channel]."""

    weight: Any  # [channels, taps], with the oldest tap first.
    bias: Any | None
    # If so, the next `channels` columns multiply its input, and those after them its output. If not, SiLU follows.
    is_gated: bool = False

    @property
    def channels(self) -> int:
        return int(self.weight.shape[0])

    @property
    def taps(self) -> int:
        return int(self.weight.shape[1])


@dataclass(frozen=True)
class Recurrence:
    """A row has all queries, then keys, then values. Each head keeps S = decay * S + key * update', and gives S' query.

    With step = softplus(gate + step_bias), the decay is exp(-exp(log_rate) * step).
    - In Mamba-2 the update is step * value, and `skip` * value is added to the output.
    - In a gated delta net, which has no `skip`, queries and keys are scaled to unit length, and queries by one over the
      root of their size too. The update is sigmoid(second gate) * (value - decay * S' key).
    """

    key_heads: int  # Each serves an equal run of the heads.
    heads: int
    key_size: int
    value_size: int
    log_rate: Any  # This and the next two have a number for each head.
    step_bias: Any
    skip: Any | None = None


@dataclass(frozen=True)
class GatedNorm:
    """An RMS norm of each run of `size` columns, times the SiLU of a gate."""

    weight: Any  # It repeats along the row.
    size: int
    eps: float
    gates_first: bool  # The gate applies before the norm, and not after.


def history_floats(channels: int) -> int:
    return HISTORY * round_up(channels, STATE_UNIT)


def matrix_floats(heads: int, key_size: int, value_size: int) -> int:
    """Each back end orders them in its own way."""
    return heads * round_up(key_size, STATE_UNIT) * round_up(value_size, STATE_UNIT)
