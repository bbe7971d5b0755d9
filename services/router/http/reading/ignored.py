"""Tells the operator of the fields that clients send and that Tokenyard passes over."""

import difflib
import re
from collections.abc import Callable, Collection

from ....common.errors import quoted

_MOST_NAMES = 256
_LONGEST_NAME = 80


class IgnoredFields:
    """Each is logged once. Clients choose the names, so only so many are kept."""

    def __init__(self, log: Callable[[str], None]) -> None:
        self._log = log
        self._logged: set[tuple[object, str]] = set()

    def note(self, owner: object, prefix: str, name: str, known: Collection[str] | None) -> None:
        """`known` has the fields of its `owner`, or is None if it is one of them that changes no answer."""
        if (key := (owner, name := name[:_LONGEST_NAME])) in self._logged or len(self._logged) >= _MOST_NAMES:
            return
        self._logged.add(key)
        path = quoted(re.sub(r"\[\d+]", "[]", prefix) + name)
        close = "".join(f" Was {each} meant?" for each in difflib.get_close_matches(name, known or (), 1, 0.75))
        why = "changes no answer here" if known is None else "is unknown"
        last = " No more such fields will be logged." * (len(self._logged) == _MOST_NAMES)
        self._log(f"A request's field {path} {why}, and is ignored.{close}{last}")
