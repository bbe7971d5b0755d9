"""JSON Schema's keywords that constrain a value, from draft 4 to 2020-12."""

from collections.abc import Callable
from typing import Any, TypeAlias

# Nothing has checked a schema, so any keyword may have any value, and a subschema may be any JSON.
Schema: TypeAlias = dict[str, Any]

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
# A value of another type passes these.
BY_TYPE = {
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "array": {
        *("items", "prefixItems", "additionalItems", "unevaluatedItems", "minItems", "maxItems", "uniqueItems"),
        *("contains", "minContains", "maxContains"),
    },
    "object": {
        *("properties", "patternProperties", "additionalProperties", "unevaluatedProperties", "propertyNames"),
        *("required", "minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
    },
}
# These apply other schemas to the same value.
IN_PLACE = {"$ref", "$dynamicRef", "$recursiveRef", "allOf", "anyOf", "oneOf", "not", "if", "then", "else"}
KEYWORDS = {"type", "enum", "const"}.union(IN_PLACE, *BY_TYPE.values())

_MAPS = {"properties", "patternProperties", "dependencies", "dependentSchemas"}
_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems", "items"}
_SINGLES = {
    *("items", "additionalItems", "unevaluatedItems", "contains", "not", "if", "then", "else"),
    *("additionalProperties", "unevaluatedProperties", "propertyNames"),
}


def map_subschemas(keyword: str, value: Any, change: Callable[[Any], Any]) -> Any:
    """A keyword's value, with `change` applied to each schema directly in it."""
    if keyword in _MAPS and isinstance(value, dict):
        return {name: change(each) for name, each in value.items()}
    if keyword in _LISTS and isinstance(value, list):
        return [change(each) for each in value]
    return change(value) if keyword in _SINGLES else value


def typed(value: Any, kind: type) -> Any:
    """The value if it is of that type, and else an empty one."""
    return value if isinstance(value, kind) else kind()


def names_in(value: Any) -> list[str]:
    return [each for each in typed(value, list) if isinstance(each, str)]


def types_of(schema: Schema) -> list[str]:
    """The types that the schema's `type` allows."""
    named: list[Any] = schema["type"] if isinstance(schema.get("type"), list) else [schema.get("type")]
    return named if all(each in TYPES for each in named) else list(TYPES)


def kinds_of(schema: Schema) -> set[str]:
    """Like `types_of`, but integers count as "number"."""
    return {"number" if each == "integer" else each for each in types_of(schema)}


def values_of(schema: Schema) -> list[Any]:
    """The values that the schema's `const` or `enum` lists."""
    return [schema["const"]] if "const" in schema else list(typed(schema.get("enum"), list))


def allows_all(schema: Any) -> bool:
    return schema is True or schema == {}


def one_of_to_any_of(schema: Schema) -> None:
    """The keyword keeps its position, which decides the order of properties."""
    if "anyOf" in schema:
        schema["allOf"] = [*typed(schema.get("allOf"), list), {"anyOf": schema.pop("oneOf")}]
    else:
        for keyword in list(schema):
            schema["anyOf" if keyword == "oneOf" else keyword] = schema.pop(keyword)
