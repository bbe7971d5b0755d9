"""Turns a JSON schema, as generators write it, into an equivalent one that llguidance is likelier to take.

What has no equivalent stays as it is, for llguidance to refuse by name or for `loosening` to take out.
"""

import re
from typing import Any

from .keywords import KEYWORDS, Schema, map_subschemas, names_in, one_of_to_any_of, typed, values_of
from .references import References
from .rewrites import rewrite
from .unions import NULLABLE, Unions

DEFINED = "#/$defs/"
_WORK_A_VALUE = 20  # Many places may refer to one large definition, so what they do with it has a budget.
_MOST_TAGS = 3  # Each can cost a copy of a definition.
_SINCE_2019 = {
    *("dependentRequired", "dependentSchemas", "minContains", "maxContains", "unevaluatedItems"),
    *("unevaluatedProperties", "$recursiveRef", "$dynamicRef"),
}
# An old draft of JSON Schema does not know these keywords, so it ignores them.
_LATER_KEYWORDS = {
    "draft-04": _SINCE_2019 | {"if", "contains", "propertyNames"},
    "draft-06": _SINCE_2019 | {"if"},
    "draft-07": _SINCE_2019,
}


def simplify(root: Schema) -> Schema:
    """The result has no annotations, and each `$ref` that leads anywhere points into its `$defs`."""
    return _Simplifier(root).run()


class _Simplifier:
    def __init__(self, root: Schema) -> None:
        draft = next((name for name in _LATER_KEYWORDS if name in typed(root.get("$schema"), str)), "")
        self._root, self._keywords = root, KEYWORDS - _LATER_KEYWORDS.get(draft, set())
        self._references = References(root, "id" if draft == "draft-04" else "$id")
        self._definitions: dict[str, Any] = {}
        self._names: dict[int, dict[tuple[str, ...], str]] = {}  # By a target's identity, then by its tags.
        self._waiting: list[tuple[str, Any, tuple[str, ...]]] = []  # A chain of references is too long to recurse on.
        self._unions: list[Schema] = []
        self._maps: list[Schema] = []
        self._copies_left = _WORK_A_VALUE * self._references.size

    def run(self) -> Schema:
        root = self._visit(self._root)
        while self._waiting:
            name, target, tags = self._waiting.pop()
            self._definitions[name] = self._visit(target, tags)
        for schema in self._maps:
            self._rewrite_names(schema)
        unions = Unions(self._target, _WORK_A_VALUE * self._references.size)
        for schema in self._unions:
            if unions.are_disjoint(schema):
                one_of_to_any_of(schema)
        root = self._resolve(root)
        root = root if isinstance(root, dict) else {"allOf": [root]}
        return root | {"$defs": self._definitions} if self._definitions else root

    def _visit(self, original: Any, tags: tuple[str, ...] = ()) -> Any:
        """`tags` are the properties that the discriminators of unions around it name."""
        if not isinstance(original, dict):
            return {} if original is True else original
        tag = typed(original.get("discriminator"), dict).get("propertyName")
        if isinstance(tag, str) and "oneOf" in original and tag not in tags:
            tags = (*tags, tag)[:_MOST_TAGS]
        schema = {}
        for keyword, value in original.items():
            # Go writes null for a slice or a map that was never set.
            if keyword in self._keywords and (value is not None or keyword in ("const", "properties")):
                visit = (lambda each: self._visit(each, tags)) if keyword in ("oneOf", "allOf") else self._visit
                schema[keyword] = map_subschemas(keyword, value, visit)
        if schema.get("properties", {}) in (None, []):  # PHP writes an empty map as a list.
            schema["properties"] = {}
        _gather_required(original, schema, tags)
        if "$ref" in schema:
            self._refer(original, schema, tags)
        simple = rewrite(schema)
        if isinstance(schema.get("oneOf"), list):
            self._unions.append(schema)
        if "propertyNames" in schema:
            self._maps.append(schema)
        return {"anyOf": [simple, NULLABLE]} if original.get("nullable") is True and simple != {} else simple

    def _refer(self, original: Schema, schema: Schema, tags: tuple[str, ...]) -> None:
        if (target := self._references.target(original)) is None:
            return
        names = self._names.setdefault(id(target), {})
        tags = tags if tags in names or len(names) < _MOST_TAGS else ()
        if tags not in names:
            names[tags] = self._define(None, original["$ref"])
            self._waiting.append((names[tags], target, tags))
        schema["$ref"] = DEFINED + names[tags]
        # llguidance takes no keyword beside a reference that leads back to itself.
        if isinstance(target, dict) and "nullable" not in target and target.get("type") == schema.get("type"):
            schema.pop("type", None)

    def _define(self, schema: Any, reference: str) -> str:
        """The name keeps the end of the client's own, which an error may quote."""
        name = re.sub(r"\W", "", reference.rpartition("/")[2][:40], flags=re.ASCII) + f"-{len(self._definitions)}"
        self._definitions[name] = schema
        return name

    def _target(self, schema: Schema) -> Any:
        """A reference that leads nowhere gives True, the schema that allows anything."""
        return self._definitions.get(typed(schema["$ref"], str).removeprefix(DEFINED), True)

    def _resolve(self, schema: Any) -> Any:
        """If the schema is only a reference, return the definition. Otherwise return the schema."""
        is_reference = isinstance(schema, dict) and schema.keys() == {"$ref"}
        return target if is_reference and isinstance(target := self._target(schema), dict) else schema

    def _rewrite_names(self, schema: Schema) -> None:
        """Express a map's `propertyNames` with keywords that llguidance has."""
        names, values = self._resolve(schema["propertyNames"]), schema.get("additionalProperties", {})
        if not isinstance(names, dict) or names.get("type", "string") != "string":
            return
        if rules := names.keys() - {"type"}:
            if schema.get("properties") or schema.keys() & {"patternProperties", "unevaluatedProperties"}:
                return
            if rules in ({"enum"}, {"const"}) and self._can_copy(len(typed(names.get("enum"), list))):
                shared = {"$ref": DEFINED + self._define(values, "values")}  # Or each name would have a copy.
                schema["properties"] = dict.fromkeys(names_in(values_of(names)), shared)
            elif (pattern := _as_pattern(names, rules)) and self._can_copy(len(pattern) // _WORK_A_VALUE):
                schema["patternProperties"] = {pattern: values}
            else:
                return
            schema["additionalProperties"] = False
        del schema["propertyNames"]

    def _can_copy(self, count: int) -> bool:
        self._copies_left -= count
        return self._copies_left >= 0


def _gather_required(original: Schema, schema: Schema, tags: tuple[str, ...]) -> None:
    """Draft 3 marks a required property in its own schema.

    A tag with a default is missing from `required`, as pydantic writes it, though no branch is chosen without it.
    """
    if isinstance(schema.get("required"), bool):
        del schema["required"]
    properties, required = typed(original.get("properties"), dict), names_in(schema.get("required"))
    if more := [name for name, each in properties.items() if name in tags or typed(each, dict).get("required") is True]:
        schema["required"] = list(dict.fromkeys([*required, *more]))


def _as_pattern(string: Schema, rules: set[str]) -> str:
    """A pattern that says all that a string's schema does, or nothing."""
    if rules == {"pattern"}:
        return str(typed(string["pattern"], str))
    if rules <= {"minLength", "maxLength"} and all(type(string[rule]) is int for rule in rules):
        return rf"^[\s\S]{{{string.get('minLength', 0)},{string.get('maxLength', '')}}}$"
    return ""
