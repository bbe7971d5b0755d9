"""SageMaker's routes, and the answer to a route that does not exist."""

import pytest

from tests.support.dialects import AUTHORIZED, post
from tests.support.servers import free_port


def test_an_unknown_route_is_told_of_all_that_exist(tiny_server):
    status, reply = tiny_server.call("/v1/nothing")
    listed = reply["error"]["message"].partition("This server has ")[2].split(", ")
    paths = post(tiny_server, "/openapi.json", None)["paths"]
    assert status == 404 and "POST /v1/messages" in listed
    assert sorted(listed) == sorted(f"{method.upper()} {path}" for path in paths for method in paths[path])


def test_ping_needs_no_key_and_invocations_does(scripted_server):
    assert [scripted_server.call("/ping", body)[0] for body in (None, b"")] == [200, 200]
    assert scripted_server.call("/invocations", {"prompt": "Hi"})[0] == 401


def test_ping_fails_while_nothing_can_be_served(processes, tiny_tokenizer):
    assert processes.router(tiny_tokenizer, f"127.0.0.1:{free_port()}").call("/ping")[0] == 503


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "[greet]"}]}),
        ("/v1/completions", {"prompt": "[greet]"}),
    ],
)
def test_invocations_answers_as_the_route_that_its_body_fits(scripted_server, path, body, stream):
    def said(route):
        reply = post(scripted_server, route, body | {"stream": stream})
        choices = [each["choices"][0] for each in (reply if stream else [reply])]
        texts = (each.get("text") or each.get("delta", each.get("message", {})).get("content", "") for each in choices)
        return (reply[0] if stream else reply)["object"], "".join(texts)

    assert said("/invocations") == said(path) and said(path)[1] == "Hello there, friend."


def test_invocations_says_which_bodies_it_takes(scripted_server):
    status, reply = scripted_server.call("/invocations", {"inputs": "Hi"}, AUTHORIZED)
    assert status == 400 and "messages, for a chat, or prompt" in reply["error"]["message"]
