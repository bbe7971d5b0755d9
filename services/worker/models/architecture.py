"""What a family makes of a config: its layers, and how its checkpoints name them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from ..layers.decoder import Decoder
from ..layers.vision import VisionTower


@dataclass(frozen=True)
class Architecture:
    decoder: Decoder
    tower: VisionTower | None = None
    prefixes: tuple[tuple[str, str], ...] = ()  # Of tensors' names: as stored, and as the layers have them.
    unused: Mapping[str, str] = field(default_factory=dict)  # Patterns of tensors that are not read, with the reason.
