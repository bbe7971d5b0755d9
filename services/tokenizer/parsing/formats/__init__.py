"""The ways in which models write tool calls. A new one is a file, and a line in this table."""

from .base import CallFormat
from .hermes import Hermes
from .llama3_json import Llama3Json
from .minimax_m2 import MiniMaxM2
from .mistral import Mistral
from .plain import BareArguments, JsonList

__all__ = ["FORMATS", "CallFormat"]

FORMATS: dict[str, CallFormat] = {
    "hermes": Hermes(),
    "llama3_json": Llama3Json(),
    "minimax_m2": MiniMaxM2(),
    "mistral": Mistral(),
    # No flag names these. A grammar makes any model write them.
    "arguments": BareArguments(),
    "list": JsonList(),
}
