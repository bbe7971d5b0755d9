"""/v1/messages on the wire. tests/client/ runs the anthropic SDK, and validates the events against its types."""

import json
import re

import pytest

from tests.support import dialects
from tests.support.dialects import AUTHORIZED, CITY, MESSAGES, post
from tests.support.scripted import CALLS, KEY, MARKUP, THOUGHT

WEATHER = {"name": "weather", "input_schema": CITY}


def request(text, **more):
    return {"max_tokens": 100, "messages": [{"role": "user", "content": text}]} | more


def whole(front, text, **more):
    return post(front, f"{MESSAGES}?beta=true", request(text, **more))


def streamed(front, text, **more):
    """The message that the events add up to, once they are seen to be in order."""
    start, *middle, end, stop = dialects.stream(front, MESSAGES, request(text, **more))
    assert [each["type"] for each in (start, end, stop)] == ["message_start", "message_delta", "message_stop"]
    message, block = start["message"], None
    for event in middle:
        assert event["index"] == len(message["content"]) and (event["type"] == "content_block_start") == (not block)
        if event["type"] == "content_block_start":
            block = event["content_block"]
        elif event["type"] == "content_block_delta":
            block |= {name: block.get(name, "") + text for name, text in event["delta"].items() if name != "type"}
        else:
            if (arguments := block.pop("partial_json", "")).endswith("}"):
                block["input"] = json.loads(arguments)
            message["content"].append(block)
            block = None
    assert not block and end["usage"]["input_tokens"] == message["usage"]["input_tokens"]
    return message | end["delta"] | {"usage": end["usage"]}


either_way = pytest.mark.parametrize("respond", [whole, streamed])


@either_way
def test_thinking_and_text_are_blocks_of_their_own(scripted_server, respond):
    message = respond(scripted_server, "[think]", thinking={"type": "adaptive"})
    thinking, text = message["content"]
    assert (thinking["type"], thinking["thinking"], text) == ("thinking", THOUGHT, {"type": "text", "text": MARKUP})
    assert thinking["signature"] and (message["stop_reason"], message["model"]) == ("end_turn", "scripted")
    assert (message["usage"]["output_tokens"], message["usage"]["output_tokens_details"]) == (5, {"thinking_tokens": 1})
    budgeted = respond(scripted_server, "[think]", thinking={"type": "enabled", "budget_tokens": 0})
    assert budgeted["content"] == [text]


@either_way
def test_each_way_to_end_has_its_stop_reason(scripted_server, respond):
    def ending(text, **more):
        message = respond(scripted_server, text, **more)
        said = [block.get("text", block.get("input")) for block in message["content"]]
        return message["stop_reason"], message["stop_sequence"], said

    cities = [arguments for _, arguments in CALLS]
    assert ending("Hi") == ("end_turn", None, [""])
    assert ending("[greet]", max_tokens=1) == ("max_tokens", None, ["Hello"])
    assert ending("[greet]", stop_sequences=["ere"]) == ("stop_sequence", "ere", ["Hello th"])
    assert ending("[call]", tools=[WEATHER]) == ("tool_use", None, cities)
    assert ending("[call]", tools=[WEATHER], max_tokens=4) == ("max_tokens", None, [cities[0], {}])
    one = {"type": "auto", "disable_parallel_tool_use": True}
    assert ending("[call]", tools=[WEATHER], tool_choice=one) == ("tool_use", None, cities[:1])
    for choice in ({"type": "any"}, {"type": "tool", "name": "weather"}):
        reason, _, said = ending("Go", tools=[WEATHER], tool_choice=choice, temperature=0)
        assert (reason, said[-1]) == ("tool_use", {"city": ""})
    form = {"format": {"type": "json_schema", "schema": CITY}}
    assert ending("Go", output_config=form, temperature=0) == ("end_turn", None, ['{"city":""}'])


@either_way
def test_input_tokens_leave_out_the_cached_ones(scripted_server, respond):
    text = f"{respond.__name__} {'and so on ' * 10}[greet]"
    first, second = (respond(scripted_server, text)["usage"] for _ in range(2))
    counted = post(scripted_server, f"{MESSAGES}/count_tokens", request(text, max_tokens=None))["input_tokens"]
    assert first["input_tokens"] == counted == second["input_tokens"] + second["cache_read_input_tokens"]
    assert second["input_tokens"] <= 16


def test_a_last_message_of_the_assistants_is_continued(tiny_server):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Oh"}]
    body = {"messages": turns, "max_tokens": 8, "temperature": 0}
    chat = post(tiny_server, "/v1/chat/completions", body | {"continue_final_message": True})
    assert post(tiny_server, MESSAGES, body)["content"][0]["text"] == chat["choices"][0]["message"]["content"]


def test_limits_are_fitted_and_a_full_context_has_the_words_that_clients_compact_on(tiny_server):
    thinking = {"type": "enabled", "budget_tokens": 31999}  # The server has no reasoning parser.
    message = whole(tiny_server, "Hi", max_tokens=32000, thinking=thinking, ignore_eos=True)
    assert message["stop_reason"] == "max_tokens" and message["usage"]["output_tokens"] == 64 - 19
    needs = []
    for length in (47, 100, 100_000):
        status, reply = tiny_server.call(MESSAGES, request("a" * length, stream=True))
        assert (status, reply["type"], reply["error"]["type"]) == (400, "error", "invalid_request_error")
        needs.append(int(re.fullmatch(r"prompt is too long: (\d+) tokens > 64 maximum", reply["error"]["message"])[1]))
    assert needs[:2] == [65, 117] and 1000 < needs[2] <= 100_017


def test_the_key_may_be_in_either_header(scripted_server):
    def status(path=MESSAGES, body=None, **headers):
        return scripted_server.call(path, body, headers)[0]

    hello = request("[greet]")
    assert status(body=hello, **{"x-api-key": KEY}) == status("/v1/models", **{"x-api-key": KEY}) == 200
    assert status(body=hello, **{"x-api-key": "dummy"} | AUTHORIZED) == 200
    assert status(body=hello, **{"x-api-key": KEY, "Authorization": "Bearer dummy"}) == 200
    for headers in ({}, {"x-api-key": "wrong"}, {"x-api-key": ""}):
        code, reply = scripted_server.call(MESSAGES, hello, headers)
        assert (code, reply["error"]["type"]) == (401, "authentication_error")


def test_a_failure_in_a_stream_is_its_last_event(scripted_server):
    *_, last = dialects.stream(scripted_server, MESSAGES, request("[forever]", max_tokens=10**6, timeout=0.2))
    assert (last["type"], last["error"]["type"]) == ("error", "timeout_error")


@pytest.mark.parametrize(
    ("change", "start"),
    [
        ({"max_tokens": None}, "max_tokens: it is missing"),
        ({"max_tokens": 0}, "max_tokens: it must be at least 1"),
        ({"messages": [], "system": "a"}, "messages: it is empty"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role: it must be"),
        (request([{"type": "tool_use", "id": "a", "name": "f"}]), "messages[0].content[0].type: only an assistant's"),
        (request([{"type": "document", "source": {"type": "base64"}}]), "messages[0].content[0].source.type: it must"),
        (
            request([{"type": "image", "source": {"type": "base64", "data": ""}}], system="a"),
            "messages[0]: this server",
        ),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type: 'web_search_20250305' is"),
        ({"tools": [{"name": "f", "strict": True, "input_schema": {"type": "array"}}]}, "tools[0].input_schema: its"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "f"}}, "tool_choice.name: 'f' is not among"),
        ({"instructions": "a"}, "instructions: it belongs to another API; here, use system"),
        ({"response_format": {"type": "json_object"}}, "response_format: it belongs to another API"),
        ({"messages": [{"role": "assistant", "content": "a", "tool_calls": [{}]}]}, "messages[0].tool_calls: it bel"),
        ({"stop_sequences": [""]}, "stop_sequences: a stop string"),
        ({"thinking": {"type": "enabled", "budget_tokens": -2}}, "thinking.budget_tokens: it must be"),
    ],
)
def test_a_refusal_names_the_field_as_the_client_wrote_it(scripted_server, change, start):
    status, reply = scripted_server.call(MESSAGES, request("Hi") | change, AUTHORIZED)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert reply["error"]["message"].startswith(start), reply


def test_an_unknown_model_is_not_found(scripted_server):
    status, reply = scripted_server.call(MESSAGES, request("Hi", model="claude"), AUTHORIZED)
    assert (status, reply["error"]["type"]) == (404, "not_found_error") and "scripted" in reply["error"]["message"]
