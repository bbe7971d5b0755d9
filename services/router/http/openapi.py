"""/openapi.json, made from the table of routes and the declarations of their bodies."""

import functools
import math
import re

from aiohttp import web
from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core.core_schema import ModelSchema

from ...common.requests.limits import RANGES
from ...version import __version__
from .reading.declaration import Declaration
from .reading.json_types import Json
from .route import Route
from .routing import RouteTable
from .writing.responses import json_response

_JSON = "application/json"


def openapi_route(table: RouteTable, has_key: bool) -> Route:
    document = functools.cache(lambda: _describe_api(table, has_key))

    async def openapi(_: web.Request) -> web.Response:
        return json_response(document())

    return Route("GET", "/openapi.json", openapi, "This document.")


def _describe_api(table: RouteTable, has_key: bool) -> Json:
    models = dict.fromkeys(each for route, dialect in table.entries for each in (route.body, dialect.error_schema))
    references, schemas = models_json_schema(
        [(model, "validation") for model in models if model],
        ref_template="#/components/schemas/{model}",
        schema_generator=_SchemaGenerator,
    )

    def content_of(model: type[BaseModel]) -> Json:
        return {_JSON: {"schema": references[model, "validation"]}}

    paths: dict[str, Json] = {}
    for route, dialect in table.entries:
        operation = _operation(route, content_of(dialect.error_schema))
        if route.body:
            operation["requestBody"] = {"required": True, "content": content_of(route.body)}
        if has_key and route.needs_key:
            operation["security"] = [{"key": []}]
        paths.setdefault(route.shown_path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tokenyard", "version": __version__},
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _operation(route: Route, error_content: Json) -> Json:
    content: Json = {route.media_type: {}}
    if route.body and "stream" in route.body.model_fields:
        content["text/event-stream"] = {}
    operation: Json = {
        "operationId": route.handler.__name__,
        "summary": route.summary,
        "responses": {
            "200": {"description": route.summary, "content": content},
            "default": {"description": "An error.", "content": error_content},
        },
    }
    if names := re.findall(r"{(\w+)", route.path):
        operation["parameters"] = [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names
        ]
    return operation


class _SchemaGenerator(GenerateJsonSchema):
    """Adds what pydantic does not know of: the limits that both APIs share, and the fields that are not read."""

    def model_schema(self, schema: ModelSchema) -> JsonSchemaValue:
        described, declaration = super().model_schema(schema), schema["cls"]
        if issubclass(declaration, Declaration):
            properties = described["properties"]
            for name in properties.keys() & RANGES.keys():
                _add_range(name, properties[name])
            for name, limit in declaration.max_entries.items():
                properties[name]["maxItems"] = limit
            for name, harmless in declaration.unsupported.items():
                properties[name] = {"enum": [None, *harmless], "description": "Only these values are supported."}
            for name in declaration.ignored:
                properties[name] = {"description": "It changes no answer, and is ignored."}
        return described

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def _add_range(name: str, schema: Json) -> None:
    """JSON Schema applies a bound only to numbers, so it can stand beside a union with null."""
    if {"type": "boolean"} in schema.get("anyOf", ()):  # A chat's `logprobs` is a switch.
        return
    low, high, low_is_allowed = RANGES[name]
    if name == "max_tokens":  # A request that only scores its prompt may ask for no tokens.
        low = 0
    schema["minimum" if low_is_allowed else "exclusiveMinimum"] = low
    if high < math.inf:
        schema["maximum"] = high
