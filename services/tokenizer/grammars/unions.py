"""Proves that no value fits two branches of a `oneOf`, which makes it an `anyOf`.

llguidance does the same, but does not look through a `$ref`, and pydantic puts every branch behind one.
"""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

from ..messages.json_text import kind_of_value
from .keywords import Schema, kinds_of, names_in, typed, values_of

# The branch that `nullable` adds. Its author means null to be valid, however many branches allow it.
NULLABLE: Schema = {"type": "null"}
_ANY = ("any", None)  # In the place of a value, it stands for all of that kind.


class _OutOfSteps(Exception):
    pass


class Unions:
    """All proofs share `steps`, since many unions may refer to one large definition. Past that, nothing is proved."""

    def __init__(self, target: Callable[[Schema], Any], steps: int) -> None:
        self._target, self._steps = target, steps

    def are_disjoint(self, union: Schema) -> bool:
        """Whether the branches differ in type, in value, or in the value of one required property: the tag."""
        try:
            branches = [self._alternatives(each) for each in union["oneOf"]]
            first = next((each for branch in branches for each in branch if "properties" in each), {})
            tags = [None, *self._required(union, first)]
            return any(self._differ(union, branches, tag) for tag in tags)
        except _OutOfSteps:
            return False

    def _differ(self, union: Schema, branches: list[list[Schema]], tag: str | None) -> bool:
        earlier: dict[str, set[Hashable]] = {}  # The values of earlier branches, by kind.
        for alternatives in branches:
            self._spend(1)
            claims = [claim for each in alternatives for claim in self._claims(union, each, tag)]
            for kind, value in claims:
                taken = earlier.get(kind)
                if taken and (value == _ANY or value in taken or _ANY in taken):
                    return False
            for kind, value in claims:
                earlier.setdefault(kind, set()).add(value)
        return True

    def _claims(self, union: Schema, schema: Schema, tag: str | None) -> Iterator[tuple[str, Hashable]]:
        """Pairs of a kind and a value that cover all that the schema allows. For an object, the value is its tag's."""
        if values := self._scalars(schema):
            yield from values
            return
        self._spend(len(typed(union.get("type"), list)) + len(typed(schema.get("type"), list)))
        for kind in kinds_of(schema) & kinds_of(union):
            is_tagged = kind == "object" and tag in self._required(union, schema)
            tags = self._scalars(typed(schema.get("properties"), dict).get(tag)) if is_tagged else []
            yield from ((kind, value) for value in tags or [_ANY])

    def _scalars(self, schema: Any) -> list[tuple[str, Hashable]]:
        """All the values that it allows, with their kinds. Empty unless it lists them, and all are scalars."""
        values = []
        for each in self._alternatives(schema):
            listed = values_of(each)
            self._spend(len(listed))
            if not listed or any(isinstance(value, dict | list) for value in listed):
                return []
            values += listed
        return [(kind_of_value(value), value) for value in values]

    def _alternatives(self, schema: Any) -> list[Schema]:
        """Schemas that between them allow all that it does. Of several that apply together, any one will do."""
        found, waiting = [], [schema]
        while waiting:
            self._spend(1)
            if (each := waiting.pop()) is False or each is NULLABLE:
                continue
            each = typed(each, dict)
            inner = typed(each.get("anyOf") or each.get("oneOf"), list) or typed(each.get("allOf"), list)[-1:]
            if "$ref" in each:
                inner = [self._target(each)]
            if inner and not each.keys() & {"properties", "const", "enum"}:
                waiting += inner
            else:
                found.append(each)
        return found

    def _required(self, *schemas: Schema) -> list[str]:
        self._spend(sum(len(typed(each.get("required"), list)) for each in schemas))
        return [name for each in schemas for name in names_in(each.get("required"))]

    def _spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise _OutOfSteps
