"""A config that is valid, and asks for something that the built-in layers lack."""

from ...common.errors import Diagnosis
from .config import TRY_TRANSFORMERS, Config


class UnsupportedVariant(Diagnosis):
    """Unless --model-impl forbids it, such a model runs on transformers' code."""


def unsupported(config: Config, key: str, because: str) -> Diagnosis:
    return UnsupportedVariant.from_proto(config.wrong(key, because, TRY_TRANSFORMERS).message)


def supported_factor(config: Config, key: str, default: float) -> float:
    """A number that our layers need above 0. transformers' code also takes the others."""
    if (value := config.get(key, float, default)) <= 0:
        raise unsupported(config, key, f"it is {value}, and only numbers above 0 are supported")
    return config.positive(key, default)
