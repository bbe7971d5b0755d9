"""The copies of whole blocks that a step carries. They come before its forward pass, in the order of these fields."""

from dataclasses import dataclass, field
from typing import NamedTuple

DROPPED = -1  # In a parcel that was received: a block that is not wanted after all.


class Parcel(NamedTuple):
    """Blocks on their way to or from another worker. Each rank has its own share of them, under the same ticket."""

    ticket: bytes
    blocks: list[int]  # On the device. In one that is lent, ~slot stands for a slot of the host tier.


@dataclass(slots=True)
class Copies:
    lent: list[Parcel] = field(default_factory=list)
    # Both are from a slot of the host tier to a block on the device. No slot is in both.
    saves: dict[int, int] = field(default_factory=dict)
    loads: dict[int, int] = field(default_factory=dict)
    received: list[Parcel] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.lent or self.saves or self.loads or self.received)
