"""Bodies as clients and agent frameworks really send them. An operator has no say in those."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.scripted import KEY
from tests.support.servers import wait_for
from tokenyard.router.http.openai.requests import parse_chat
from tokenyard.router.http.reading.ignored import IgnoredFields

CHAT = "/v1/chat/completions"
HI = {"role": "user", "content": "hi"}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}


def parsed(logged=None, **body):
    ignored = IgnoredFields(print if logged is None else logged.append)
    return parse_chat({"messages": [HI]} | body, ignored).prompts[0]


def test_fields_that_change_no_answer_are_ignored_and_each_is_logged_once(tiny_server):
    plain = {"messages": [HI], "seed": 1, "max_tokens": 4}
    part = {"type": "text", "text": "hi", "cache_control": {"type": "ephemeral"}}
    laden = plain | {
        "messages": [{"role": "user", "content": [part], "id": "m1", "provider_specific_fields": {"a": 1}}],
        "stream_options": {"include_usage": True},
        "store": True,
        "service_tier": "flex",
        "verbosity": "low",
        "chat_id": "c",
        "temprature": 5,
        "a\nb": 1,
    }
    for _ in range(2):
        assert tiny_server.call(CHAT, laden)[1]["choices"] == tiny_server.call(CHAT, plain)[1]["choices"]
    tiny_server.call(CHAT, plain | {"the_last_one": 1})
    wait_for(lambda: "the_last_one" in tiny_server.process.output, "the log")
    for name in (
        "'chat_id' is unknown",
        "'messages[].content[].cache_control' changes no",
        "'messages[].id'",
        r"'a\nb'",
    ):
        assert tiny_server.process.output.count(name) == 1, name
    assert "'temprature' is unknown, and is ignored. Was temperature meant?" in tiny_server.process.output


def test_an_unknown_field_is_ignored_at_every_level():
    def body(more):
        function, picture = WEATHER["function"] | more, {"url": "data:,"} | more
        call = CALL | {"function": CALL["function"] | more} | more
        return more | {
            "messages": [
                {"role": "user", "content": [{"type": "image_url", "image_url": picture} | more]} | more,
                {"role": "assistant", "tool_calls": [call]},
            ],
            "tools": [WEATHER | {"function": function} | more],
            "tool_choice": {"type": "function", "function": {"name": "weather"} | more} | more,
            "response_format": {"type": "json_schema", "json_schema": {"schema": {}} | more} | more,
            "structured_outputs": more,
            "stream": True,
            "stream_options": more,
        }

    logged = []
    assert parsed(logged, **body({"detail": "low"})) == parsed(**body({}))
    assert len(logged) == 14


def test_only_so_many_names_are_kept():
    logged = []
    parsed(logged, **{f"field{number}": 1 for number in range(5000)})
    assert len(logged) == 256 and logged[-1].endswith("No more such fields will be logged.")


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"content": ["a", {"text": "b"}, {"type": "output_text", "text": "c"}]}, {"content": "a\nb\nc"}),
        ({"content": None, "refusal": "No."}, {"content": "No."}),
        ({"content": [{"type": "refusal", "refusal": "No."}]}, {"content": "No."}),
        (
            {"content": [{"type": "thinking", "thinking": "Hm", "signature": "x"}, "a"]},
            {"content": "a", "reasoning": "Hm"},
        ),
        ({"function_call": CALL["function"]}, {"tool_calls": [{"function": CALL["function"]}]}),
        ({"content": "a", "function_call": {"name": "", "arguments": ""}}, {"content": "a"}),
        ({"role": "tool"}, {"role": "tool", "content": ""}),
        ({"role": "tool", "content": None}, {"role": "tool", "content": ""}),
    ],
)
def test_other_forms_of_a_turn_read_as_the_usual_one(given, meant):
    assert parsed(messages=[{"role": "assistant"} | given]) == parsed(messages=[{"role": "assistant"} | meant])


def test_a_schema_beside_json_object_is_enforced():
    messages, schema = [{"role": "user", "content": "Hi"}], {"required": ["a"]}
    form = {"type": "json_object", "schema": schema}
    assert parsed(messages=messages, response_format=form) == parsed(messages=messages, guided_json=schema)


@settings(max_examples=60)
@given(
    st.sampled_from(["[call]", "[think]", "[greet]", "nothing"]),
    st.integers(1, 8),
    st.sampled_from([{}, {"stop": ["Os"]}, {"tool_choice": "required"}, {"parallel_tool_calls": False}]),
    st.booleans(),
)
def test_whatever_was_answered_can_be_sent_back(scripted_server, cue, max_tokens, options, with_results):
    def ask(path, messages, **more):
        body = {"messages": messages, "tools": [WEATHER]} | more
        status, reply = scripted_server.call(path, body, {"Authorization": f"Bearer {KEY}"})
        assert status == 200, reply
        return reply

    messages = [{"role": "user", "content": cue}]
    answer = ask(CHAT, messages, max_tokens=max_tokens, temperature=0, **options)["choices"][0]["message"]
    calls = answer.get("tool_calls", ())
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "Cold"} for call in calls if with_results]
    messages += [answer, *results, HI]
    ask(CHAT, messages, max_tokens=1)
    prompt = ask("/detokenize", None, tokens=ask("/tokenize", messages)["tokens"])["prompt"]
    for text in (call["function"]["arguments"] for call in calls):
        assert text in prompt or json.dumps(text) in prompt
    assert (answer["content"] or "") in prompt
