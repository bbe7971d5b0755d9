"""What the device holds of the adapters, for one layer.

A row whose sequence has an adapter becomes y * factors + up(down(x)) + shifts, or whole(x) + shifts if the adapter
replaces the module. `up` has the adapter's scale in it. DoRA needs the factors, and trained biases the shifts.
"""

import enum
from dataclasses import dataclass
from typing import Any

RANK_MULTIPLE = 16
# The kernels' AdapterContents, which says what one slot has for one module. With all three at 0 it has nothing.
RANK, IS_AFFINE, IS_WHOLE, CONTENTS_WIDTH = 0, 1, 2, 4


class AdaptedRows(enum.IntEnum):
    EVERY = 0  # x and y have a row for each token.
    PICKED = 1  # y has only the rows that sample.
    SAMPLED = 2  # So has x.


@dataclass(frozen=True)
class AdapterStack:
    """A fused linear has a part for each of its modules, and they lie side by side. An array with no room is None."""

    starts: tuple[int, ...]  # Each part's first column, and then the width.
    parts: Any  # A vector of [parts + 1, 2]: those columns, each with its module's number.
    contents: Any  # A vector of [slots, modules, CONTENTS_WIDTH], which all stacks share.
    factors: Any  # This and the next are vectors of [slots, outputs].
    shifts: Any
    down: Any = None  # The others hold elements. This one is [slots, parts, rank, inputs].
    up: Any = None  # [slots, rank, outputs].
    whole: Any = None  # [slots, outputs, inputs], or for an embedding [slots, tokens, outputs].

    @property
    def rank(self) -> int:
        return 0 if self.up is None else int(self.up.shape[1])

    @property
    def inputs(self) -> int:
        """Of a linear."""
        matrix = self.whole if self.down is None else self.down
        return 0 if matrix is None else int(matrix.shape[-1])
