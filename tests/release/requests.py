"""The HTTP routes, and the fields that their requests take, as a running server's /openapi.json has them."""

import collections
import copy
import json

from tests.release.responses import HEADERS
from tests.release.snapshots import NEEDS

_CALL = {"id": "a", "type": "function", "function": {"name": "weather", "arguments": "{}"}}
# It has an object of each kind that an idle field may be in.
_CHAT = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": "Yes", "tool_calls": [_CALL]},
        {"role": "tool", "tool_call_id": "a", "content": "Rain"},
    ],
    "tools": [{"type": "function", "function": {"name": "weather"}}],
}
_ANSWERED = {"max_tokens": 1, "stream": True, "stream_options": {}}
_BODIES = {
    "/v1/chat/completions": _CHAT | _ANSWERED,
    "/v1/completions": {"prompt": "Hi"} | _ANSWERED,
    "/tokenize": _CHAT,
    "/detokenize": {"tokens": [5]},
}
# It is declared with its values, but nothing reads it.
_DETAIL = ".image_url.detail"
_IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
# These exclude each other, so a body has one only to try a field inside it.
_OUTPUTS = {
    "response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "object"}}},
    "structured_outputs": {"choice": ["a"]},
}


def fields(server):
    """Those that ask for something. `idle_fields` has the others."""
    surface = collections.defaultdict(set)
    for route, operation, schemas in _operations(server):
        surface[route] |= set() if "security" in operation else {"keyless"}
        for path, schema in _walk(_body_of(operation), schemas):
            if not _is_idle(path, schema):
                surface[f"{route} {path}".strip()] |= set(_describe(schema))
    return dict(surface)


def idle_fields(server):
    """Those that are taken and not read, with the values that are. A server may take them without declaring them."""
    surface = collections.defaultdict(set)
    for route, operation, schemas in _operations(server):
        for path, schema in _walk(_body_of(operation), schemas):
            if _is_idle(path, schema) and (values := _idle_values(schema)):
                surface[f"{route} {path}"] |= {json.dumps(each, separators=(",", ":")) for each in values}
    return dict(surface)


def refusal(server, subject, value):
    """What the server says against a request with this value of an idle field, or None."""
    _, route, path = subject.split()
    *parents, name = keys = path.removeprefix(".").split(".")
    body = copy.deepcopy(_BODIES[route] | {key: each for key, each in _OUTPUTS.items() if key == keys[0]})
    allowed = None
    if path.endswith(_DETAIL):  # The model takes no image, so the request may fail as it would without the field.
        body["messages"] = [{"role": "user", "content": [copy.deepcopy(_IMAGE)]}]
        allowed = server.call(route, body, HEADERS)[1]
    objects = [body]
    for key in parents:
        inner = [each[key.removesuffix("[]")] for each in objects if key.removesuffix("[]") in each]
        objects = [item for each in inner if isinstance(each, list) for item in each] if "[]" in key else inner
    assert objects, f"no body here has a place for {subject}"
    for each in objects:
        each[name] = json.loads(value)
    status, reply = server.call(route, body, HEADERS)
    return None if status == 200 or reply == allowed else reply["error"]["message"]


def _operations(server):
    document = server.call("/openapi.json", headers=HEADERS)[1]
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            yield f"{method.upper()} {path}", operation, document["components"]["schemas"]


def _body_of(operation):
    return operation.get("requestBody", {}).get("content", {}).get("application/json", {}).get("schema")


def _walk(schema, schemas, path=""):
    """Each schema at or below this one, by a path such as `.messages[].role`. A union gives one for each member."""
    if schema is None:
        return
    if "$ref" in schema:
        yield from _walk(schemas[schema["$ref"].rpartition("/")[2]], schemas, path)
    elif members := schema.get("anyOf"):
        for member in members:
            yield from _walk(member, schemas, path)
    else:
        yield path, schema
        yield from _walk(schema.get("items"), schemas, f"{path}[]")
        for name, inner in schema.get("properties", {}).items():
            yield from _walk(inner, schemas, f"{path}.{name}")


def _is_idle(path, schema):
    """A label has no type. A field that Tokenyard lacks lists null, and the values that ask for nothing."""
    if path.endswith(_DETAIL):
        return True
    return None in schema["enum"] if "enum" in schema else "type" not in schema


def _idle_values(schema):
    return [each for each in schema.get("enum", [] if "type" in schema else ["x"]) if each is not None]


def _describe(schema):
    yield from map(json.dumps, schema["enum"]) if "enum" in schema else [schema["type"]]
    yield from (NEEDS + name for name in schema.get("required", ()))
