"""How a router tells that a tokenizer and a worker serve the same model."""

import os

from ..errors import encodable


def source_of(model: str) -> str:
    """Every path to the same folder gives the same result."""
    return encodable(os.path.realpath(model)) if os.path.isdir(model) else model
