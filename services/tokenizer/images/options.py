"""An image processor's settings: from --mm-processor-kwargs, or else from the model's files."""

import math
from collections.abc import Callable
from typing import Annotated, Any

from msgspec import Meta

from ...common.errors import Diagnosis, quoted
from ...common.json_types import convert
from ...common.sources import ModelSource
from ...common.sources.image_processor import read_image_processor

Colour = tuple[float, ...]
_FLAG = "--mm-processor-kwargs"
_ONLY_VALUES = {"do_resize": True, "do_rescale": True, "do_normalize": True, "do_center_crop": False}


class Options:
    """A model family reads the settings that it supports. `refuse_unread` then refuses any other key of the flag."""

    def __init__(self, source: ModelSource, config: dict[str, Any], overrides: dict[str, Any]) -> None:
        self._source, self._config, self._overrides = source, config, overrides
        self._stored: dict[str, Any] = {}
        self._known: list[str] = []

    def read_files(self, **only_values: bool) -> None:
        self._stored = read_image_processor(self._source)
        for key, only in (_ONLY_VALUES | only_values).items():
            if self._stored.get(key) not in (None, only):
                raise self.wrong(key, f"only {str(only).lower()} is supported")
        if not math.isclose(self._checked("rescale_factor", self._stored, 1 / 255, float, "a number"), 1 / 255):
            raise self.wrong("rescale_factor", "only 1/255 is supported")

    def require_files_or(self, key: str) -> None:
        """For a family whose models differ in this setting, so that no default is safe."""
        if not self._stored and key not in self._overrides:
            raise self.wrong(key, "the model has neither preprocessor_config.json nor processor_config.json")

    def of_model(self, path: str, default: Any) -> Any:
        """A value in the model's config. A bad one gives the default here, because the worker reports it."""
        value: Any = self._config
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        try:
            return convert(value, Annotated[int, Meta(ge=1)] if type(default) is int else type(default), "valid")
        except ValueError:
            return default

    def count(self, key: str, default: int, least: int, most: int) -> int:
        kind = Annotated[int, Meta(ge=least, le=most)]
        return int(self._get(key, default, kind, f"a whole number from {least} to {most}"))

    def number(self, key: str, default: float, least: float, most: float) -> float:
        kind = Annotated[float, Meta(ge=least, le=most)]
        return float(self._get(key, default, kind, f"a number from {least} to {most}"))

    def expand(self, key: str, as_others: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        """Turn an object into the keys that it stands for, as `size` does for `min_pixels` and `max_pixels`."""
        for name, value in self._get(key, {}, dict[str, Any], "an object").items():
            if key in self._overrides and not as_others({key: {name: value}}) and value is not None:
                raise self.wrong(key, f"it has no setting {quoted(name)}")
        self._stored, self._overrides = (own | as_others(own) for own in (self._stored, self._overrides))

    def edge(self, key: str, default: int, least: int, most: int) -> int:
        """transformers saves the other ways to give a size beside `longest_edge`, as nulls."""
        kind = dict[str, Annotated[int, Meta(ge=least, le=most)] | None]
        wanted = f'{{"longest_edge": N}}, with N from {least} to {most}'
        size = self._get(key, {"longest_edge": default}, kind, wanted)
        if [name for name, value in size.items() if value is not None] != ["longest_edge"]:
            raise self.wrong(key, f"it is {quoted(size)}, and must be {wanted}")
        return int(size["longest_edge"])

    def switch(self, key: str, default: bool) -> bool:
        return bool(self._get(key, default, bool, "true or false"))

    def colour(self, key: str, default: Colour, least: float = -1000) -> Colour:
        kind = Annotated[list[Annotated[float, Meta(ge=least, le=1000)]], Meta(min_length=3, max_length=3)]
        return tuple(self._get(key, default, kind, f"three numbers from {least} to 1000"))

    def deviation(self, key: str, default: Colour) -> Colour:
        return self.colour(key, default, least=0.001)

    def refuse_unread(self) -> None:
        if unknown := sorted(self._overrides.keys() - set(self._known)):
            because = f"this model's image processor has no setting {quoted(unknown[0])}"
            raise bad_flag(because, f"give only these: {', '.join(sorted(self._known))}")

    def wrong(self, key: str, because: str) -> Diagnosis:
        if key in self._overrides:
            return bad_flag(f"`{key}`: {because}", "correct it, or leave it out")
        return Diagnosis(
            f"cannot use `{key}` of the image processor of {self._source.name}",
            where="loading the tokenizer",
            because=because,
            fix="correct it in preprocessor_config.json or processor_config.json, or download those again",
        )

    def _get(self, key: str, default: Any, kind: Any, wanted: str) -> Any:
        self._known.append(key)
        return self._checked(key, self._overrides if key in self._overrides else self._stored, default, kind, wanted)

    def _checked(self, key: str, values: dict[str, Any], default: Any, kind: Any, wanted: str) -> Any:
        try:
            return convert(default if values.get(key) is None else values[key], kind, wanted)
        except ValueError as error:
            raise self.wrong(key, str(error)) from None


def bad_flag(because: str, fix: str) -> Diagnosis:
    return Diagnosis(f"cannot use {_FLAG}", where="loading the tokenizer", because=because, fix=fix)
