"""Tells the operator of the fields that clients send and that Tokenyard ignores."""

import difflib
from collections.abc import Callable, Collection, Container, Iterator
from typing import Any, NamedTuple

from ....common.errors import quoted

_MAX_NAMES = 256
_LONGEST_NAME = 80


class Skipped(NamedTuple):
    """The fields of one JSON object that were not read."""

    declaration: type
    holder: dict[str, Any]  # That object, as it is in the body.
    names: list[str]
    declared: Collection[str]  # The fields that are read, one of which the client may have meant.
    harmless: Container[str]  # The fields that are known to change no answer.


class IgnoredFields:
    """Each name is logged once. Clients choose the names, so there is a limit on how many are remembered."""

    def __init__(self, log: Callable[[str], None]) -> None:
        self._log = log
        self._logged: set[tuple[type, str]] = set()

    def log_new(self, body: Any, skipped: list[Skipped]) -> None:
        if not (new := list(self._remember(skipped))):
            return
        paths = dict(_paths_to({id(each.holder) for each, _ in new}, body))
        lines = [_describe(each, paths[id(each.holder)], name) for each, name in new]
        if len(self._logged) >= _MAX_NAMES:
            lines[-1] += " No more such fields will be logged."
        for line in lines:
            self._log(line)

    def log_once(self, line: str) -> None:
        """For something else that is ignored. The line must be a constant."""
        if (str, line) not in self._logged:
            self._logged.add((str, line))
            self._log(line)

    def _remember(self, skipped: list[Skipped]) -> Iterator[tuple[Skipped, str]]:
        """Yield the names that have not been logged before."""
        for each in skipped:
            for name in each.names:
                if len(self._logged) >= _MAX_NAMES:
                    return
                if (key := (each.declaration, name[:_LONGEST_NAME])) not in self._logged:
                    self._logged.add(key)
                    yield each, name[:_LONGEST_NAME]


def _describe(skipped: Skipped, path: str, name: str) -> str:
    field = quoted(f"{path}.{name}".removeprefix("."))
    if name in skipped.harmless:
        return f"A request's field {field} changes no answer here, and is ignored."
    similar = difflib.get_close_matches(name, skipped.declared, n=1, cutoff=0.75)
    return f"A request's field {field} is unknown, and is ignored." + (f" Was {similar[0]} meant?" if similar else "")


def _paths_to(wanted: set[int], value: Any) -> Iterator[tuple[int, str]]:
    """Find objects by their ids, and yield each with a path such as `.messages[].content[]`.

    pydantic does not tell a validator where it is. This search runs only for a request that has a new name to log.
    """
    if id(value) in wanted:
        yield id(value), ""
    is_object = isinstance(value, dict)
    for key, inner in value.items() if is_object else enumerate(value):
        if isinstance(inner, (dict, list)):
            for found, path in _paths_to(wanted, inner):
                yield found, (f".{key}" if is_object else "[]") + path
