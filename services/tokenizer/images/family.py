"""How one family of models takes an image."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ...common.errors import Diagnosis
from ...protocol.image_pb2 import Slice
from .options import Colour

if TYPE_CHECKING:
    from PIL.Image import Image as Picture


CLIP_MEAN, CLIP_DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


class BadImage(Exception):
    """Its message is written for the client who sent the image."""


class Size(NamedTuple):
    width: int
    height: int


@dataclass(frozen=True)
class Family(ABC):
    placeholder: ClassVar[str]  # The token whose embeddings the features replace.
    in_template: ClassVar[str]  # What a chat template writes for an image.
    only_parts: ClassVar[bool] = False  # Its template takes no plain string as a turn's content.
    mean: Colour
    deviation: Colour

    @abstractmethod
    def words(self, size: Size, index: int) -> list[str]:
        """The strings that replace the prompt's image number `index`. Each placeholder is one of them."""

    @abstractmethod
    def slices(self, picture: "Picture") -> Iterator[Slice]:
        """The image's slices, in the order of their placeholders."""

    def columns(self, size: Size) -> int:
        """For a model with M-RoPE: how many of the image's tokens make a row."""
        return 0

    def find_ids(self, tokenizer: Any) -> dict[str, int]:
        """Token ids by string. The placeholder's is enough, unless `words` bypass the tokenizer, as Mistral's do."""
        ids = tokenizer.backend_tokenizer.encode(self.placeholder * 2, add_special_tokens=False).ids
        token = tokenizer.backend_tokenizer.token_to_id(self.placeholder)
        if ids.count(token) != 2:
            raise wrong_tokenizer(f"it has no token {self.placeholder}, which stands for a part of an image")
        return {self.placeholder: token}


def wrong_tokenizer(because: str) -> Diagnosis:
    fix = "use the tokenizer that came with the model"
    return Diagnosis(
        "the tokenizer does not suit this image model", where="loading the tokenizer", because=because, fix=fix
    )


def whole(picture: "Picture") -> Slice:
    return Slice(height=picture.height, width=picture.width, pixels=picture.tobytes())


def tiles(picture: "Picture", size: Size) -> Iterator[Slice]:
    for top in range(0, picture.height, size.height):
        for left in range(0, picture.width, size.width):
            yield whole(picture.crop((left, top, left + size.width, top + size.height)))
