"""A config that is valid, and asks for something that the built-in layers lack."""

from ...common.errors import Diagnosis
from .config import TRY_TRANSFORMERS, Config


class UnsupportedVariant(Diagnosis):
    """Unless --model-impl forbids it, such a model runs on transformers' code."""


def unsupported(config: Config, key: str, because: str) -> Diagnosis:
    return UnsupportedVariant.from_proto(config.wrong(key, because, TRY_TRANSFORMERS).message)
