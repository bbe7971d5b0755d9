"""The OpenAPI document, made from the table of routes and the declarations of their requests."""

import functools
import math
import re
from collections.abc import Iterator
from typing import Any

import msgspec
from aiohttp import web

from ... import __version__
from ...common.requests.limits import RANGES
from .reading.declaration import Declaration, Json
from .route import Route
from .routing import RouteTable
from .writing.responses import json_response

_SCHEMAS = "#/components/schemas/{name}"
_JSON = "application/json"


def openapi_route(table: RouteTable, has_key: bool) -> Route:
    @functools.cache
    def document() -> msgspec.Raw:
        return msgspec.Raw(msgspec.json.encode(_describe_api(table, has_key)))

    async def openapi(_: web.Request) -> web.Response:
        return json_response(document())

    return Route("GET", "/openapi.json", openapi, "This document.")


def _describe_api(table: RouteTable, has_key: bool) -> Json:
    kinds = [kind for route, dialect in table.entries for kind in (route.body, dialect.error_schema) if kind]
    _, schemas = msgspec.json.schema_components(kinds, ref_template=_SCHEMAS)
    for declaration in _descendants(Declaration):
        if schema := schemas.get(declaration.__name__):
            _add_limits(schema["properties"], declaration)
    paths = {}
    for route, dialect in table.entries:
        operation = _operation(route, dialect.error_schema)
        if has_key and route.needs_key:
            operation["security"] = [{"key": []}]
        paths[re.sub(r":[^}]*", "", route.path)] = {route.method.lower(): operation}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Tokenyard", "version": __version__},
        "paths": paths,
        "components": {"schemas": schemas, "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _operation(route: Route, error: type) -> Json:
    streams = route.body and "stream" in route.body.__struct_fields__
    content: Json = {route.media_type: {}} | ({"text/event-stream": {}} if streams else {})
    operation: Json = {
        "operationId": route.handler.__name__,
        "summary": route.summary,
        "responses": {
            "200": {"description": route.summary, "content": content},
            "default": {"description": "An error.", "content": _json_of(error)},
        },
    }
    if route.body:
        operation["requestBody"] = {"required": True, "content": _json_of(route.body)}
    if names := re.findall(r"{(\w+)", route.path):
        operation["parameters"] = [
            {"name": n, "in": "path", "required": True, "schema": {"type": "string"}} for n in names
        ]
    return operation


def _json_of(kind: type) -> Json:
    return {_JSON: {"schema": {"$ref": _SCHEMAS.format(name=kind.__name__)}}}


def _add_limits(properties: Json, declaration: type[Declaration]) -> None:
    """JSON Schema applies a bound only to values of its own type, so it can stand beside a union."""
    for name, schema in properties.items():
        if name in RANGES and {"type": "boolean"} not in schema.get("anyOf", ()):
            low, high, low_is_allowed = RANGES[name]
            schema["minimum" if low_is_allowed else "exclusiveMinimum"] = 0 if name == "max_tokens" else low
            if high < math.inf:
                schema["maximum"] = high
        if name in declaration.most:
            schema["maxItems"] = declaration.most[name]
    for name, harmless in declaration.lacking.items():
        properties[name] = {"enum": [None, *harmless], "description": "Not supported, but for these values."}
    for name in declaration.ignored:
        properties[name] = {"description": "It changes no answer, and is ignored."}


def _descendants(kind: type[Any]) -> Iterator[type[Declaration]]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)
