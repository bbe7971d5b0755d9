"""How a tokenizer and a worker say that they are of one model."""

import os

from ..errors import encodable


def source_of(model: str) -> str:
    """The same for every spelling of a folder."""
    return encodable(os.path.realpath(model)) if os.path.isdir(model) else model
