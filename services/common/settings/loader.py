"""Reads --model-loader-extra-config."""

import json
from dataclasses import asdict, dataclass
from typing import Annotated

from msgspec import Meta

from ..errors import quoted
from ..json_types import convert
from .parsers import load_object

MAX_CONCURRENCY = 256
# Each key's type, and how a message describes it.
_KEYS = {
    "concurrency": (Annotated[int, Meta(ge=1, le=MAX_CONCURRENCY)], f"a whole number from 1 to {MAX_CONCURRENCY}"),
    "memory_limit": (Annotated[int, Meta(ge=-1)], "a whole number of bytes, 0 for the least, or -1 for the default"),
}


@dataclass(frozen=True)
class LoaderOptions:
    """These apply to each rank. None takes the default for the kind of storage."""

    concurrency: int | None = None
    memory_limit: int | None = None  # The size of the read-ahead buffer, in bytes.

    def __str__(self) -> str:
        return json.dumps(asdict(self))


def parse_loader_options(text: str) -> LoaderOptions:
    values = load_object(text, '{"concurrency": 16}')
    if unknown := values.keys() - _KEYS.keys():
        raise ValueError(f"the loader has no option {quoted(min(unknown))}, only concurrency and memory_limit")
    given = {key: convert(value, *_KEYS[key], name=key) for key, value in values.items() if value is not None}
    return LoaderOptions(**{key: value for key, value in given.items() if value != -1})
