"""The keys of the HTTP responses, and the metrics, from a server of the scripted model."""

import collections
import contextlib

from prometheus_client.parser import text_string_to_metric_families

from tests.support.scripted import KEY

HEADERS = {"Authorization": f"Bearer {KEY}"}
_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}
# These hold objects whose keys are tokens.
_BY_TOKEN = ("prompt_logprobs[]", "choices[].logprobs.top_logprobs[]")
# The values of these labels are documented. The others' are a server's own.
_LISTED_LABELS = ("cause", "finished_reason", "reason")

_EVERYTHING = {"temperature": 0, "max_tokens": 8, "return_token_ids": True, "prompt_logprobs": 1}
_CHAT = _EVERYTHING | {"logprobs": True, "top_logprobs": 1, "tools": [{"function": {"name": "weather"}}]}
_GENERATIONS = {
    "/v1/completions": [_EVERYTHING | {"prompt": "Hi[greet]", "logprobs": 1}],
    "/v1/chat/completions": [_CHAT | {"messages": [{"role": "user", "content": cue}]} for cue in ("[think]", "[call]")],
}
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_OTHERS = {
    "/tokenize": {"prompt": "Hi", "return_token_strs": True},
    "/detokenize": {"tokens": [5]},
    **dict.fromkeys(("/v1/models", "/v1/models/scripted", "/version", "/health", "/health/live", "/status")),
}


def keys(server):
    def reply(path, body, status=200):
        got, value = server.call(path, body, HEADERS)
        assert got == status, value
        return value

    surface = keys_of("an error", [reply("/v1/completions", {"prompt": "Hi", "top_p": 5}, 400)])
    for path, bodies in _GENERATIONS.items():
        surface |= keys_of(path, [reply(path, body) for body in bodies])
        surface |= keys_of(f"{path} streamed", [event for body in bodies for event in reply(path, body | _STREAMED)])
    for path, body in _OTHERS.items():
        surface |= keys_of(path, [reply(path, body)])
    return surface | {"/": {_get(server, "/")[0]}}


def keys_of(name, values):
    """For each place in these JSON values, such as `.choices[].text`, the types that it holds other than null."""
    surface = collections.defaultdict(set)

    def add(path, value):
        surface[f"{name} {path}".strip()] |= set() if value is None else {_TYPES[type(value)]}
        if isinstance(value, list):
            for item in value:
                add(f"{path}[]", item)
        elif isinstance(value, dict):
            for key, inner in value.items():
                add(f"{path}.{'TOKEN' if path.endswith(_BY_TOKEN) else key}", inner)

    for value in values:
        add("", value)
    return dict(surface)


def metrics(server):
    """Each series' name, with its type and its labels."""
    surface = collections.defaultdict(set)
    for family in text_string_to_metric_families(_get(server, "/metrics")[1]):
        for sample in family.samples:
            labels = (f"{name}={value}" if name in _LISTED_LABELS else name for name, value in sample.labels.items())
            surface[sample.name] |= {f"({family.type})", *labels}
    return dict(surface)


def _get(server, path):
    """Its media type and its text."""
    with contextlib.closing(server.send(path, headers=HEADERS)) as connection:
        response = connection.getresponse()
        assert response.status == 200
        return response.headers.get_content_type(), response.read().decode()
