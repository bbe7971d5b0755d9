"""Finds what a `$ref` points to, within one schema."""

import contextlib
from typing import Any
from urllib.parse import unquote, urljoin

from .keywords import Schema

_LONGEST_ADDRESS = 2048  # Each reference is joined to its base, so the cost would grow with their product.


class References:
    def __init__(self, root: Schema, id_keyword: str) -> None:
        """`id_keyword` gives a schema its address: `$id`, or `id` in draft 4."""
        self.size = 0  # In JSON values.
        self._bases: dict[int, str] = {}  # The address that each `$ref` is relative to, by its schema's identity.
        self._places: dict[tuple[str, str], Any] = {("", ""): root}  # By address and anchor.
        waiting: list[tuple[Any, str]] = [(root, "")]
        while waiting:
            value, base = waiting.pop()
            self.size += 1
            if isinstance(value, dict):
                base = self._index(value, base, id_keyword)
                waiting += ((each, base) for each in value.values())
            elif isinstance(value, list):
                waiting += ((each, base) for each in value)

    def target(self, schema: Schema) -> Any:
        """What the schema's `$ref` points to. None if that is missing, or in another document."""
        if id(schema) not in self._bases:
            return None
        address, fragment = _locate(self._bases[id(schema)], schema["$ref"])
        if not fragment.startswith("/"):
            return self._places.get((address, fragment))
        place = self._places.get((address, ""))
        for step in fragment.split("/")[1:]:
            try:
                place = place[int(step) if isinstance(place, list) else step.replace("~1", "/").replace("~0", "~")]  # type: ignore[index]
            except (LookupError, TypeError, ValueError):
                return None
        return place

    def _index(self, schema: Schema, base: str, id_keyword: str) -> str:
        if isinstance(schema.get(id_keyword), str):
            base, anchor = _locate(base, schema[id_keyword])
            self._places.setdefault((base, ""), schema)
            self._places.setdefault((base, anchor), schema)
        for keyword in ("$anchor", "$dynamicAnchor"):
            if isinstance(schema.get(keyword), str):
                self._places.setdefault((base, schema[keyword]), schema)
        if isinstance(schema.get("$ref"), str):
            self._bases[id(schema)] = base
        return base


def _locate(base: str, reference: str) -> tuple[str, str]:
    address, _, fragment = reference.partition("#")
    with contextlib.suppress(ValueError):  # An address that is no URL is only a name.
        address = urljoin(base, address) if address else base
    return address[:_LONGEST_ADDRESS], unquote(fragment)
