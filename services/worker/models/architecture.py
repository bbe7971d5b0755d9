"""What a family makes of a config: its layers, and how its checkpoints name them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from ...common.errors import Diagnosis
from ..checkpoint.config import Config
from ..layers.attention import Attention
from ..layers.decoder import Decoder
from ..layers.vision import VisionTower

# An image model's decoder, in checkpoints as they are published, and as transformers 5 holds it.
NESTED_DECODER = (("language_model.", ""), ("model.language_model.", "model."))
_ONLY_TEXT = "only text is served"


@dataclass(frozen=True)
class Architecture:
    decoder: Decoder
    tower: VisionTower | None = None
    prefixes: tuple[tuple[str, str], ...] = ()  # Of tensors' names: as stored, and as the layers have them.
    unused: Mapping[str, str] = field(default_factory=dict)  # Patterns of tensors that are not read, with the reason.
    notice: str = ""
    without_tower: "Architecture | None" = None  # What serves text if the tower cannot be loaded. It shares the layers.

    @property
    def whole_image_tokens(self) -> int:
        """If an image's tokens all see each other: the most that it may have."""
        if not self.tower:
            return 0
        attentions = (each for each in self.decoder.stage().walk() if isinstance(each, Attention))
        return self.tower.most_tokens if any(each.sees_whole_images for each in attentions) else 0


def nested(decoder: Decoder, outer: Config) -> Decoder:
    """An image model's own config may tie its decoder's embeddings too."""
    return replace(decoder, is_tied=decoder.is_tied or outer.get("tie_word_embeddings", bool, False))


def text_alone(text: Architecture, outer: Config, towers: str) -> Architecture:
    """For a model whose towers we lack. `towers` is a pattern of their modules' names."""
    unused = {**text.unused, rf"(model\.)?({towers})\..*": _ONLY_TEXT}
    notice = "Only text is served: Tokenyard lacks this model's encoders for other input, and does not load them."
    return Architecture(nested(text.decoder, outer), None, NESTED_DECODER, unused, notice)


def with_images(
    text: Architecture,
    add_tower: Callable[[Decoder], tuple[Decoder, VisionTower]],
    prefixes: tuple[tuple[str, str], ...] = (),
    unused: Mapping[str, str] | None = None,
) -> Architecture:
    """For a model that is also of use without images. `text` comes from `text_alone`, and is the fallback."""
    try:
        decoder, tower = add_tower(text.decoder)
    except Diagnosis as fault:
        return replace(text, notice=tower_notice(fault))
    prefixes = (*prefixes, *((f"model.{stored}", own) for stored, own in prefixes))
    kept = {pattern: why for pattern, why in text.unused.items() if why != _ONLY_TEXT} | dict(unused or {})
    own = replace(text, decoder=decoder, tower=tower, prefixes=(*text.prefixes, *prefixes), unused=kept, notice="")
    return replace(own, without_tower=text)


def tower_notice(fault: Diagnosis) -> str:
    return f"Only text is served, without the vision tower: {fault.message.error}, because {fault.message.because}."
