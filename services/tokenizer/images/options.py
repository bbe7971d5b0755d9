"""An image processor's settings: from --mm-processor-kwargs, or else from the model's files."""

import math
from collections.abc import Callable
from typing import Any

from ...common.errors import Diagnosis, quoted
from ...common.sources import ModelSource

Colour = tuple[float, ...]
_FLAG = "--mm-processor-kwargs"
_ONLY_VALUES = {"do_resize": True, "do_rescale": True, "do_normalize": True, "do_center_crop": False}


class Options:
    """A family reads each setting that it has. Whatever the flag names beside those is refused."""

    def __init__(self, source: ModelSource, config: dict[str, Any], overrides: dict[str, Any]) -> None:
        self._source, self._config, self._overrides = source, config, overrides
        self._stored: dict[str, Any] = {}
        self._known: list[str] = []

    def read_files(self) -> None:
        """transformers 5 saves within processor_config.json what it once saved in a file of its own."""
        nested = (self._source.read_json("processor_config.json") or {}).get("image_processor")
        self._stored = nested if isinstance(nested, dict) else self._source.read_json("preprocessor_config.json") or {}
        for key, only in _ONLY_VALUES.items():
            if self._stored.get(key) not in (None, only):
                raise self.wrong(key, f"only {str(only).lower()} is supported")
        if not math.isclose(self._checked("rescale_factor", self._stored, 1 / 255, _is_number, "a number"), 1 / 255):
            raise self.wrong("rescale_factor", "only 1/255 is supported")

    def of_model(self, path: str, default: Any) -> Any:
        """A value in the model's config, of the default's type. A fault in it is the worker's to report."""
        value: Any = self._config
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        value = int(value) if type(value) is float and value.is_integer() else value
        return value if type(value) is type(default) and not (type(value) is int and value < 1) else default

    def count(self, key: str, default: int, least: int, most: int) -> int:
        def fits(value: Any) -> bool:
            return type(value) is int and least <= value <= most

        return int(self._get(key, default, fits, f"a whole number from {least} to {most}"))

    def edge(self, key: str, default: int, least: int, most: int) -> int:
        def fits(value: Any) -> bool:
            edge = value.get("longest_edge") if isinstance(value, dict) else None
            return type(edge) is int and least <= edge <= most and sum(each is not None for each in value.values()) == 1

        wanted = f'{{"longest_edge": N}}, with N from {least} to {most}'
        return int(self._get(key, {"longest_edge": default}, fits, wanted)["longest_edge"])

    def switch(self, key: str, default: bool) -> bool:
        return bool(self._get(key, default, lambda value: type(value) is bool, "true or false"))

    def colour(self, key: str, default: Colour, least: float = -1000) -> Colour:
        def fits(value: Any) -> bool:
            is_three = isinstance(value, list | tuple) and len(value) == 3
            return is_three and all(_is_number(each) and least <= each <= 1000 for each in value)

        return tuple(map(float, self._get(key, default, fits, f"three numbers from {least} to 1000")))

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

    def _get(self, key: str, default: Any, fits: Callable[[Any], bool], wanted: str) -> Any:
        self._known.append(key)
        return self._checked(key, self._overrides if key in self._overrides else self._stored, default, fits, wanted)

    def _checked(self, key: str, values: dict[str, Any], default: Any, fits: Callable[[Any], bool], wanted: str) -> Any:
        value = default if values.get(key) is None else values[key]
        if not fits(value):
            raise self.wrong(key, f"it is {quoted(value)}, and must be {wanted}")
        return value


def bad_flag(because: str, fix: str) -> Diagnosis:
    return Diagnosis(f"cannot use {_FLAG}", where="loading the tokenizer", because=because, fix=fix)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e9
