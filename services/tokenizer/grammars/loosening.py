"""Takes out of a simplified schema what llguidance cannot enforce. Every value that fitted before still fits.

It runs in the checking process, since only llguidance can say whether it takes a pattern or a bound.
"""

import enum
import functools
import json
from collections.abc import Callable, Iterator
from typing import Any

from .keywords import Schema, map_subschemas, one_of_to_any_of, typed
from .simplifier import DEFINED

_COUNTS = ("minProperties", "maxProperties")


class Leniency(enum.IntEnum):
    STRICT = 0
    # Keywords may be left unenforced. An unknown type, a `$ref` to a missing part, or what nothing fits is refused.
    KEYWORDS = 1
    # Nothing is refused. A tool is one of many, and often not the caller's own.
    ALL = 2


def loosened(schema: Schema, leniency: Leniency, compiles: Callable[[Schema], bool]) -> Iterator[Schema]:
    """Yield ever looser forms of the schema. `compiles` is asked only about small schemas, without subschemas."""
    schema = _everywhere(schema, _Pruner(schema, leniency, compiles).prune)
    yield schema
    own_type = {"type": schema["type"]} if "type" in schema else {}  # A call's arguments must stay an object.
    yield _everywhere(schema, _without_intersections) | own_type
    if leniency is Leniency.ALL:
        yield own_type


def _everywhere(root: Schema, change: Callable[[Schema], Schema]) -> Schema:
    def visit(schema: Any) -> Any:
        if not isinstance(schema, dict):
            return schema is not False
        return {keyword: map_subschemas(keyword, value, visit) for keyword, value in change(dict(schema)).items()}

    definitions = {name: visit(each) for name, each in root.get("$defs", {}).items()}
    return dict(visit({keyword: root[keyword] for keyword in root if keyword != "$defs"}), **{"$defs": definitions})


class _Pruner:
    def __init__(self, root: Schema, leniency: Leniency, compiles: Callable[[Schema], bool]) -> None:
        self._defined, self._leniency = {DEFINED + name for name in root.get("$defs", ())}, leniency
        self._verdict = functools.cache(lambda text: compiles(json.loads(text)))

    def prune(self, schema: Schema) -> Schema:
        """Without `oneOf`, and with `not`, `if` and their like gone, a looser subschema only makes the whole looser."""
        if "oneOf" in schema:
            one_of_to_any_of(schema)
        if "patternProperties" in schema and not self._takes(schema, "patternProperties"):
            _merge_patterns(schema)
        return {keyword: value for keyword, value in schema.items() if self._takes(schema, keyword)}

    def _takes(self, schema: Schema, keyword: str) -> bool:
        if self._leniency < Leniency.ALL and (
            keyword in ("$ref", "type") or (keyword, schema[keyword]) == ("enum", [])
        ):
            return True  # If it fails, the schema is wrong.
        if keyword == "$ref":
            return typed(schema[keyword], str) in self._defined
        # min/maxProperties work only if every listed property is required.
        keywords = [keyword, *(schema.keys() & {"properties", "required"} if keyword in _COUNTS else ())]
        alone = {each: map_subschemas(each, schema[each], lambda _: True) for each in keywords}
        return self._verdict(json.dumps(alone))


def _merge_patterns(schema: Schema) -> None:
    """Any property that is not listed may then have any of the values that some name could."""
    values = list(typed(schema.pop("patternProperties"), dict).values())
    if "additionalProperties" in schema:
        schema["additionalProperties"] = {"anyOf": [*values, schema["additionalProperties"]]}


def _without_intersections(schema: Schema) -> Schema:
    """Keywords that llguidance takes one by one may fail together, as those beside a recursive `$ref` do."""
    if "patternProperties" in schema:
        _merge_patterns(schema)
    if "properties" not in schema:
        for keyword in ("$ref", "anyOf", "allOf"):
            if keyword in schema:
                return {keyword: schema[keyword][:1] if keyword == "allOf" else schema[keyword]}
    return {key: value for key, value in schema.items() if key not in ("$ref", "anyOf", "allOf", *_COUNTS)}
