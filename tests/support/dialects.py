"""Calls to the Responses and Messages APIs, over the wire."""

import contextlib
import json

from tests.support.scripted import KEY

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
AUTHORIZED = {"Authorization": f"Bearer {KEY}"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def events_in(response):
    """Read a stream as it comes. Each event must be named by its type."""
    assert response.headers["Content-Type"] == "text/event-stream", response.read()
    while name := response.readline():
        event = json.loads(response.readline().removeprefix(b"data: "))
        assert (name, response.readline()) == (f"event: {event['type']}\n".encode(), b"\n")
        yield event


def stream(front, path, body, headers=AUTHORIZED):
    with contextlib.closing(front.send(path, body | {"stream": True}, headers)) as connection:
        return list(events_in(connection.getresponse()))


def post(front, path, body, headers=AUTHORIZED):
    status, reply = front.call(path, body, headers)
    assert status == 200, reply
    return reply
