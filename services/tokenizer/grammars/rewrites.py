"""Rewrites one schema's own keywords into equivalent ones. Its subschemas are already simplified."""

from typing import Any

from .keywords import BY_TYPE, IN_PLACE, TYPES, Schema, allows_all, kinds_of, names_in, typed, types_of

# The standard's formats. Any other, such as pydantic's "path" or OpenAPI's "password", is only an annotation.
_FORMATS = (
    *(
        "date-time",
        "date",
        "time",
        "duration",
        "email",
        "idn-email",
        "hostname",
        "idn-hostname",
        "ipv4",
        "ipv6",
        "uuid",
    ),
    *("uri", "uri-reference", "uri-template", "iri", "iri-reference", "json-pointer", "relative-json-pointer", "regex"),
)
_COUNTS = ("Length", "Items", "Properties")
# Generators write their language's largest number for "no limit". No answer is this long, and no double is larger.
_ENDLESS_COUNT, _LARGEST_DOUBLE = 2**31 - 1, 1.797693134862315e308


def rewrite(schema: Schema) -> Any:
    """This may change `schema` in place."""
    for step in (_types, _negation, _format, _limits, _conditions, _unevaluated, _arrays, _objects, _combinations):
        step(schema)
    if schema.get("anyOf") == [] or allows_all(schema.get("not")):
        return False
    for keyword in ("allOf", "anyOf"):
        if schema.keys() == {keyword} and len(typed(schema[keyword], list)) == 1:
            return schema[keyword][0]
    return schema


def _drop(schema: Schema, *keywords: str) -> None:
    for keyword in keywords:
        schema.pop(keyword, None)


def _types(schema: Schema) -> None:
    if isinstance(schema.get("type"), str):
        schema["type"] = schema["type"].lower()  # Google's APIs write capitals.
    elif isinstance(schema.get("type"), list):
        schema["type"] = [each.lower() if isinstance(each, str) else each for each in schema["type"]]
    if schema.get("type") in ("any", ""):
        del schema["type"]
    for kind in BY_TYPE.keys() - kinds_of(schema):
        _drop(schema, *BY_TYPE[kind])


def _negation(schema: Schema) -> None:
    negated = schema.get("not")
    if negated is False:
        del schema["not"]
    elif isinstance(negated, dict) and negated.keys() == {"type"} and "integer" not in types_of(negated):
        barred = {*types_of(negated), *["integer"] * ("number" in types_of(negated))}
        schema["type"] = [each for each in TYPES if each in types_of(schema) and each not in barred]
        del schema["not"]


def _format(schema: Schema) -> None:
    if schema.get("format") in [f"uuid{version}" for version in range(1, 9)]:
        schema["format"] = "uuid"
    if schema.get("format") not in _FORMATS:
        _drop(schema, "format")


def _limits(schema: Schema) -> None:
    for least, most in ((f"min{count}", f"max{count}") for count in _COUNTS):
        for keyword in (least, most):
            if isinstance(schema.get(keyword), float) and schema[keyword].is_integer():
                schema[keyword] = int(schema[keyword])
        if schema.get(least) == 0:
            del schema[least]
        if typed(schema.get(most), int) >= _ENDLESS_COUNT:
            del schema[most]
    for keyword, sign in (("minimum", -1), ("maximum", 1)):
        if sign * typed(schema.get(keyword), float) >= _LARGEST_DOUBLE:
            del schema[keyword]


def _conditions(schema: Schema) -> None:
    has_no_effect = allows_all(schema.get("then", True)) and allows_all(schema.get("else", True))
    if "if" not in schema or (has_no_effect and not schema.keys() & {"unevaluatedProperties", "unevaluatedItems"}):
        _drop(schema, "if", "then", "else")


def _unevaluated(schema: Schema) -> None:
    """They differ from the plain keywords only in what other schemas of the same value have covered."""
    is_alone = not schema.keys() & (IN_PLACE | {"dependentSchemas", "contains"})
    other_items = "additionalItems" if isinstance(schema.get("items"), list) else "items"
    for keyword, plain in (("unevaluatedProperties", "additionalProperties"), ("unevaluatedItems", other_items)):
        if allows_all(schema.get(keyword)) or plain in schema:
            _drop(schema, keyword)
        elif keyword in schema and is_alone:
            schema[plain] = schema.pop(keyword)


def _arrays(schema: Schema) -> None:
    if schema.get("uniqueItems") is False or schema.get("maxItems") in (0, 1):
        _drop(schema, "uniqueItems")
    if "contains" not in schema:
        _drop(schema, "minContains", "maxContains")
    elif schema.get("minContains") == 0 and not schema.keys() & {"maxContains", "unevaluatedItems"}:
        _drop(schema, "contains", "minContains")


def _objects(schema: Schema) -> None:
    required = set(names_in(schema.get("required")))

    def is_met(dependency: Any) -> bool:
        return required.issuperset(names_in(dependency)) if isinstance(dependency, list) else allows_all(dependency)

    for keyword in ("dependencies", "dependentRequired", "dependentSchemas"):
        if all(map(is_met, typed(schema.get(keyword), dict).values())):
            _drop(schema, keyword)
    if typed(schema.get("minProperties"), int) <= len(required):
        _drop(schema, "minProperties")
    is_closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
    if is_closed and typed(schema.get("maxProperties"), int) >= len(typed(schema.get("properties"), dict)):
        _drop(schema, "maxProperties")


def _combinations(schema: Schema) -> None:
    if isinstance(schema.get("anyOf"), list):
        schema["anyOf"] = [each for each in schema["anyOf"] if each is not False]
    if isinstance(schema.get("allOf"), list):
        schema["allOf"] = [each for each in schema["allOf"] if not allows_all(each)]
        if not schema["allOf"]:
            del schema["allOf"]
