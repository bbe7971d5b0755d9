"""How a body is validated against its declaration, and what a client is told about a bad one."""

import gc
import tracemalloc
from typing import Annotated, Literal

import pytest
from pydantic import Field

from tokenyard.common.errors import RequestError
from tokenyard.router.http.openai.declarations import ChatRequest, CompletionRequest
from tokenyard.router.http.reading.declaration import Declaration, read
from tokenyard.router.http.reading.ignored import IgnoredFields
from tokenyard.router.http.reading.json_types import Array, Integer
from tokenyard.router.http.server import DIALECTS

HI = {"role": "user", "content": "hi"}


def refusal(declaration, body):
    with pytest.raises(RequestError) as caught:
        read(declaration, body, IgnoredFields(print))
    return str(caught.value)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"top_k": 1.5}, "top_k: it must be an integer, not 1.5"),
        ({"top_k": True}, "top_k: it must be an integer"),
        ({"stream": "yes"}, "stream: it must be true or false, not 'yes'"),
        ({"stop": 7}, "stop: it must be a string or an array, not 7"),
        ({"stop": ["a", 7]}, "stop: stop[1] must be a string, not 7"),
        ({"prompt": [1, "a"]}, "prompt: prompt[1] must be an integer, not 'a'"),
        ({"prompt": [[1], [2, {}]]}, "prompt: prompt[1][1] must be an integer"),
        ({"prompt": [[1, True]]}, "prompt: it must not hold true or false"),
        ({"prompt": None}, "prompt: it is missing"),
        ({"logit_bias": {"stop": 1}}, "logit_bias: each key must be an integer, not 'stop'"),
        ({"logit_bias": {"1": "x"}}, "logit_bias: each value must be a number, not 'x'"),
        ({"structured_outputs": {"json": 1}}, "structured_outputs.json: it must be a JSON object or a string, not 1"),
        ({"prompt": None, "prompt_embeds": "x"}, "prompt_embeds: Tokenyard does not support this; leave it out"),
    ],
    ids=str,
)
def test_a_refusal_names_the_field_and_says_what_it_must_be(fields, message):
    assert refusal(CompletionRequest, {"prompt": "hi"} | fields) == message


def test_a_wrong_type_is_told_before_the_fields_that_it_explains():
    body = {"messages": [HI], "tools": [{"type": "custom", "custom": {}}]}
    assert refusal(ChatRequest, body) == "tools[0].type: it must be 'function', not 'custom'"


class Text(Declaration):
    type: Literal["text"]
    text: str


class Count(Declaration):
    type: Literal["count"]
    count: Integer = 1


class Blocks(Declaration):
    blocks: str | Array[Annotated[Text | Count, Field(discriminator="type")]]


def test_a_union_of_objects_is_read_by_its_tag():
    logged, blocks = [], [{"type": "count", "count": None}, {"type": "text", "text": "a", "texts": 1}]
    fields = read(Blocks, {"blocks": blocks}, IgnoredFields(logged.append))
    assert fields.blocks == [Count(type="count", count=1), Text(type="text", text="a")]
    assert logged == ["A request's field 'blocks[].texts' is unknown, and is ignored. Was text meant?"]


@pytest.mark.parametrize(
    ("block", "message"),
    [
        ({"type": "text"}, "blocks[0].text: it is missing"),
        ({"text": "a"}, "blocks[0].type: it is missing"),
        ({"type": "image"}, "blocks[0].type: it must be one of 'text', 'count', not 'image'"),
        (7, "blocks[0]: it must be a JSON object, not 7"),
    ],
)
def test_a_bad_member_of_a_union_is_refused_by_its_own_field(block, message):
    assert refusal(Blocks, {"blocks": [block]}) == message


def schemas_in(value):
    if isinstance(value, dict):
        yield value
    if isinstance(value, dict | list | tuple):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from schemas_in(inner)


def test_every_array_and_map_of_every_dialect_stops_at_its_first_bad_entry():
    bodies = [route.body for dialect in DIALECTS for route in dialect(None, None).routes() if route.body]
    schemas = list(schemas_in([body.__pydantic_core_schema__ for body in bodies]))
    entries = [(each, each.get("items_schema") or each.get("values_schema")) for each in schemas]
    containers = [each for each, entry in entries if entry and entry["type"] != "any"]
    assert containers and all(each.get("fail_fast") for each in containers)


def test_a_refused_body_is_freed_without_a_garbage_collection():
    gc.disable()
    tracemalloc.start()
    try:
        try:
            read(ChatRequest, {"messages": [HI | {"content": [{"text": 1, "a": "x" * 10**7}]}]}, IgnoredFields(print))
        except RequestError as error:
            assert error.field == "messages[0].content[0].text"
        assert tracemalloc.get_traced_memory()[0] < 10**6
    finally:
        tracemalloc.stop()
        gc.enable()
