"""How a setting is declared. Its flag, its help and its row in docs/settings.md all come from the declaration."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Flag:
    help: str
    parse: Callable[[str], Any] = str  # Raises ValueError, saying what it wants.
    choices: tuple[str, ...] = ()
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Other names for choices.
    short: str = ""
    # For a secret: the environment variable that gives its default and passes it to child processes. It is never shown.
    secret_variable: str = ""


def setting(default: Any, help: str, parse: Callable[[str], Any] = str, **details: Any) -> Any:
    """A dataclass field. A boolean default makes a switch, and a tuple a flag that takes several values."""
    flag = Flag(help, parse, **details)
    return dataclasses.field(default=default, repr=not flag.secret_variable, metadata={"flag": flag})
