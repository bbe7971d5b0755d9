"""Reads --lora-modules."""

import json
from typing import NamedTuple

from .parsers import load_object

MAX_NAME_LENGTH = 256
MAX_RANK, MAX_SLOTS = 512, 1024
_FORMS = 'give NAME=PATH, or {"name": NAME, "path": PATH}'


class NamedAdapter(NamedTuple):
    name: str
    source: str

    def __str__(self) -> str:
        return json.dumps({"name": self.name, "path": self.source})


def check_adapter_name(name: str) -> None:
    if not (0 < len(name) <= MAX_NAME_LENGTH and name.isprintable()):
        raise ValueError(f"an adapter's name must have 1 to {MAX_NAME_LENGTH} printable characters")


def parse_adapter(text: str) -> NamedAdapter:
    """vLLM's `base_model_name` is only a label, and the parent that is listed here is always the served model."""
    if text.lstrip().startswith("{"):
        values = load_object(text, '{"name": "sql", "path": "/adapters/sql"}')
        name, source = values.get("name"), values.get("path")
    else:
        name, _, source = text.partition("=")
    if not (isinstance(name, str) and isinstance(source, str) and source):
        raise ValueError(_FORMS)
    check_adapter_name(name)
    return NamedAdapter(name, source)
