"""Puts a chat's images into its prompt.

A template is made to write a secret mark where it would write the model's own word for an image. So only a real image
gets a place, and that word is just another token when a user types it.
"""

import hashlib
import itertools
import secrets
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ...common.errors import RequestError
from ...protocol.common_pb2 import Message
from ...protocol.image_pb2 import Image, ImagePlace
from ..messages.turns import prompt_order
from .cache import ImageCache
from .family import BadImage, Family, Size

MOST_PROMPT_PIXELS = 256_000_000
MOST_PROMPT_BYTES = 256 << 20  # Once resized and sliced.
_CACHE_BYTES = 128 << 20
_HASH_BYTES = 16
_MARK = f"image{secrets.token_hex(16)}"


class _Upload(NamedTuple):
    field: str
    number: int  # In the prompt, from 1.
    file: bytes
    words: Sequence[str] = ()
    columns: int = 0

    def refusal(self, why: object) -> RequestError:
        return RequestError(self.field, f"image {self.number} cannot be used: {why}")


class ImageSupport:
    """The images that a model accepts: none, if it has no family. Safe to use from several threads."""

    def __init__(
        self, family: Family | None, ids: Mapping[str, int] | None = None, limit: int = 0, notice: str = ""
    ) -> None:
        self.family, self.ids, self.limit, self.notice = family, ids or {}, limit, notice
        self.cache = ImageCache(self._prepare, _CACHE_BYTES)
        self.fingerprint = {"image settings": hashlib.sha256(repr(family).encode()).hexdigest()} if family else {}

    def open(self, messages: Sequence[Message]) -> "PromptImages":
        """Only headers are read, so a prompt that is too long is refused before anything is decoded."""
        uploads: list[_Upload] = []
        pixels, order = 0, prompt_order(messages)
        for turn in order:
            for index, part in enumerate(messages[turn].parts):
                if part.WhichOneof("part") in ("image", "image_url"):
                    upload = _Upload(f"messages[{turn}].content[{index}]", len(uploads) + 1, part.image)
                    size = self._measure(upload)
                    if (pixels := pixels + size.width * size.height) > MOST_PROMPT_PIXELS:
                        raise upload.refusal(f"a prompt's images may have {MOST_PROMPT_PIXELS:,} pixels in all")
                    uploads.append(self._with_words(upload, size))
        return PromptImages(self, [messages[turn] for turn in order], uploads)

    def _measure(self, upload: _Upload) -> Size:
        if self.family is None:
            raise upload.refusal("this model takes only text")
        if upload.number > self.limit:
            raise upload.refusal(f"a prompt may have at most {self.limit} (--limit-mm-per-prompt)")
        from .decoding import measure

        try:
            return measure(upload.file)
        except BadImage as error:
            raise upload.refusal(error) from None

    def _with_words(self, upload: _Upload, size: Size) -> _Upload:
        assert self.family
        try:
            return upload._replace(words=self.family.words(size, upload.number - 1), columns=self.family.columns(size))
        except BadImage as error:
            raise upload.refusal(error) from None

    def _prepare(self, file: bytes) -> Image:
        from .decoding import decode

        assert self.family
        image = Image(slices=self.family.slices(decode(file)), mean=self.family.mean, deviation=self.family.deviation)
        image.hash = hashlib.sha256(image.SerializeToString(deterministic=True)).digest()[:_HASH_BYTES]
        return image


class PromptImages:
    """The images of one prompt. Call `adapt`, then `expand_text` or `expand_ids`, then `finish`."""

    def __init__(self, support: ImageSupport, messages: Sequence[Message], uploads: list[_Upload]) -> None:
        self._support, self._family, self._messages, self._uploads = support, support.family, messages, uploads
        self._typed = [0] * (len(uploads) + 1)  # The placeholders in the text before each image, and after the last.

    def __bool__(self) -> bool:
        return bool(self._uploads)

    def adapt(self, turns: Sequence[dict[str, Any]], template: str) -> str:
        """Put the images in `turns`, which has one for each message, and return the template to render them with.

        An empty template stands for mistral-common.
        """
        if (family := self._family) is None:
            return template
        writes_images = family.in_template in template or "image_token" in template
        image = {"type": "image"} if template else {"type": "image_url", "image_url": _MARK}
        for turn, message in zip(turns, self._messages, strict=True):
            texts = [None if part.HasField("image") else part.text for part in message.parts]
            if None in texts and template and not writes_images:
                turn["content"] = "\n".join(_MARK if text is None else text for text in texts)
            elif None in texts or (texts and writes_images and family.only_parts):
                turn["content"] = [image if text is None else {"type": "text", "text": text} for text in texts]
        if not (self and writes_images):
            return template
        variable = f"{{% set image_token = '{_MARK}' %}}\n" * ("image_token" in template)
        return variable + template.replace(family.in_template, _MARK)

    def expand_text(self, text: str) -> str:
        if not (self and self._family):
            return text
        chunks = text.split(_MARK)
        self._check_count(len(chunks) - 1)
        self._typed = [chunk.count(self._family.placeholder) for chunk in chunks]
        expansions = ("".join(upload.words) for upload in self._uploads)
        return "".join(chunk + words for chunk, words in itertools.zip_longest(chunks, expansions, fillvalue=""))

    def expand_ids(self, ids: list[int]) -> list[int]:
        """For Mistral's tokenizers, which make no special token of any text."""
        if not (self and self._family):
            return ids
        id_of, uploads, expanded = self._support.ids, iter(self._uploads), list[int]()
        self._check_count(ids.count(placeholder := id_of[self._family.placeholder]))
        for token in ids:
            expanded += [id_of[word] for word in next(uploads).words] if token == placeholder else [token]
        return expanded

    def finish(self, ids: Sequence[int], dropped: int = 0) -> tuple[list[Image], list[ImagePlace]]:
        """Return each distinct image, and their positions in `ids` once its first `dropped` tokens are cut off."""
        if not (self and self._family):
            return [], []
        word = self._family.placeholder
        placeholder, counts = self._support.ids[word], [upload.words.count(word) for upload in self._uploads]
        positions = [position - dropped for position, token in enumerate(ids) if token == placeholder]
        if len(positions) != sum(counts) + sum(self._typed):
            raise RequestError("messages", f"their text has something like {word}, which would move the images")
        images, places, end, total = dict[bytes, Image](), [], 0, 0
        for upload, typed, count in zip(self._uploads, self._typed, counts, strict=False):
            own = positions[end + typed : (end := end + typed + count)]
            if own[-1] < 0:
                continue
            if own[0] < 0:
                raise upload.refusal("truncate_prompt_tokens would cut it in two")
            try:
                image, size = self._support.cache.get(upload.file)
            except BadImage as error:
                raise upload.refusal(error) from None
            if (total := total + size * (image.hash not in images)) > MOST_PROMPT_BYTES:
                raise upload.refusal(f"once resized, a prompt's images may take {MOST_PROMPT_BYTES >> 20} MiB in all")
            images[image.hash] = image
            places.append(_place(image.hash, own, upload.columns))
        return list(images.values()), places

    def _check_count(self, written: int) -> None:
        if written != len(self._uploads):
            reason = f"the model's chat template wrote {written} of their {len(self._uploads)} images"
            raise RequestError("messages", f"{reason}; put images in the user's turns")


def _place(name: bytes, positions: list[int], columns: int) -> ImagePlace:
    place = ImagePlace(hash=name, columns=columns)
    for _, run in itertools.groupby(enumerate(positions), lambda pair: pair[1] - pair[0]):
        own = [position for _, position in run]
        place.starts.append(own[0])
        place.counts.append(len(own))
    return place
