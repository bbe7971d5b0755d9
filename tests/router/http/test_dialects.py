"""A dialect needs only its own code and a line in the server's list."""

import sys
from pathlib import Path

import jsonschema
import pytest

from tests.support.servers import Processes

OWN_KEY, OPENAI_KEY = {"X-Key": "k"}, {"Authorization": "Bearer k"}
BODY = {"words": "Oak", "length": 8}


@pytest.fixture(scope="module")
def router(tiny):
    program = (sys.executable, "-P", Path(__file__).with_name("second_dialect.py"))
    with Processes() as processes:
        tokenizer, worker = (processes.service(name, tiny).address for name in ("tokenizer", "worker"))
        router = processes.router(tokenizer, worker, flags=["--api-key=k"], program=program)
        router.await_health(200)
        yield router


def test_it_gets_the_same_answer_under_its_own_id(router):
    usual = router.call("/v1/completions", {"prompt": "Oak", "max_tokens": 8, "temperature": 0}, OPENAI_KEY)[1]
    reply = router.call("/second", BODY, OWN_KEY | {"X-Request-Id": "a"})
    assert reply == (200, {"id": "second-a", "words": usual["choices"][0]["text"]})


@pytest.mark.parametrize(
    ("body", "headers", "status", "cause"),
    [
        (BODY, {}, 401, "key"),
        ({"words": "Oak"}, OWN_KEY, 400, "length: it is missing"),
        (BODY | {"length": 10**6}, OWN_KEY, 400, "maximum context length"),
    ],
)
def test_every_error_on_its_routes_has_its_format(router, body, headers, status, cause):
    given_status, reply = router.call("/second", body, headers)
    assert given_status == status and cause in reply["complaint"]
    assert router.call("/v1/completions", {}, headers)[1]["error"]["code"] == 401


def test_the_openapi_document_describes_it(router):
    document = router.call("/openapi.json", headers=OPENAI_KEY)[1]

    def fits(part, value):
        schema = part["content"]["application/json"]["schema"] | {"components": document["components"]}
        return jsonschema.Draft202012Validator(schema).is_valid(value)

    own, chat = (document["paths"][path]["post"] for path in ("/second", "/v1/chat/completions"))
    assert fits(own["requestBody"], BODY) and not fits(own["requestBody"], {"role": "user"})
    assert fits(chat["requestBody"], {"messages": [{"role": "user"}]})
    assert fits(own["responses"]["default"], {"complaint": "a"})
    assert not fits(chat["responses"]["default"], {"complaint": "a"})
