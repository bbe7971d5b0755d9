"""What a family makes of a config: its layers, and how its checkpoints name them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from ..checkpoint.config import Config
from ..layers.decoder import Decoder
from ..layers.vision import VisionTower

# An image model's decoder, in checkpoints as they are published, and as transformers 5 holds it.
NESTED_DECODER = (("language_model.", ""), ("model.language_model.", "model."))


@dataclass(frozen=True)
class Architecture:
    decoder: Decoder
    tower: VisionTower | None = None
    prefixes: tuple[tuple[str, str], ...] = ()  # Of tensors' names: as stored, and as the layers have them.
    unused: Mapping[str, str] = field(default_factory=dict)  # Patterns of tensors that are not read, with the reason.
    notice: str = ""


def nested(decoder: Decoder, outer: Config) -> Decoder:
    """An image model's own config may tie its decoder's embeddings too."""
    return replace(decoder, is_tied=decoder.is_tied or outer.get("tie_word_embeddings", bool, False))


def text_alone(text: Architecture, outer: Config, towers: str) -> Architecture:
    """For a model whose towers we lack. `towers` is a pattern of their modules' names."""
    unused = {**text.unused, rf"(model\.)?({towers})\..*": "only text is served"}
    notice = "Only text is served: Tokenyard lacks this model's encoders for other input, and does not load them."
    return Architecture(nested(text.decoder, outer), None, NESTED_DECODER, unused, notice)
