"""What a response says of how its answer ended, who made it, and how much of it was reasoning."""

import pytest

from tests.support.checkpoints import EOS
from tests.support.scripted import KEY, MARKUP, THOUGHT
from tokenyard.client import Client

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


@pytest.fixture
def ask(scripted_server):
    def run(cue, path=CHAT, **fields):
        """The choice and the usage, which must be the same in a stream."""
        body = fields | ({"messages": [{"role": "user", "content": cue}]} if path == CHAT else {"prompt": cue})
        body, key = {"temperature": 0, "max_tokens": 40} | body, {"Authorization": f"Bearer {KEY}"}
        status, whole = scripted_server.call(path, body, key)
        assert status == 200, whole
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        *_, last, usage = scripted_server.call(path, body | streaming, key)[1]
        assert last["choices"][0]["stop_reason"] == whole["choices"][-1]["stop_reason"]
        assert last["system_fingerprint"] == usage["system_fingerprint"] == whole["system_fingerprint"]
        assert usage["usage"]["completion_tokens_details"] == whole["usage"]["completion_tokens_details"]
        return whole["choices"][0], whole["usage"]["completion_tokens_details"]["reasoning_tokens"]

    return run


@pytest.fixture
def client(scripted_server):
    with Client(scripted_server.grpc_address, api_key=KEY) as client:
        yield client


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_stop_reason_is_the_string_or_the_token_that_the_request_named(ask, client, path):
    (there,) = client.tokenize(" there", add_special_tokens=False)
    for fields, expected in [
        ({"stop": ["friend", "o th"]}, "o th"),
        ({"stop": ["o th"], "include_stop_str_in_output": True}, "o th"),
        ({"stop_token_ids": [there]}, there),
        ({"stop": ["never"], "stop_token_ids": [EOS]}, None),
        ({"max_tokens": 1}, None),
    ]:
        assert ask("[greet]", path, **fields)[0]["stop_reason"] == expected
        answer = client.generate("[greet]", temperature=0, **fields)
        assert (answer.stop_string or answer.stop_token_id or None) == expected


def test_the_system_fingerprint_is_the_workers(tiny_server):
    (worker,) = tiny_server.peers().values()
    assert tiny_server.complete(prompt="hi", n=2)["system_fingerprint"] == worker["fingerprint"] != ""
    with Client(tiny_server.grpc_address) as client:
        assert client.generate("hi", max_tokens=1).fingerprint == worker["fingerprint"]


def test_reasoning_tokens_are_counted_without_their_markers(ask):
    assert ask("[think]")[1] == ask("[think]", include_reasoning=False)[1] == 1
    assert ask("[think]", n=3)[1] == 3 and ask("[greet]")[1] == 0
    assert ask("[think]", max_tokens=9, bad_words=["</think>"], ignore_eos=True)[1] == 8


@pytest.mark.parametrize("budget", [0, 1, 5])
def test_a_thinking_budget_ends_the_reasoning_and_the_answer_goes_on(ask, client, budget):
    (end,) = client.tokenize("</think>", add_special_tokens=False)
    endless = {"logit_bias": {end: -100, EOS: -50}, "max_tokens": budget + 3, "thinking_token_budget": budget}
    choice, counted = ask("[think]", **endless)
    assert counted == budget and choice["message"]["content"] == MARKUP
    assert choice["message"].get("reasoning", "").startswith(THOUGHT if budget else "")
    assert client.generate("<think>", temperature=0, **endless).token_ids[budget] == end
    assert client.generate("<think> Hello", temperature=0, **endless).token_ids[budget] == end


def test_each_prompt_of_a_request_may_open_the_reasoning_itself(scripted_server, client):
    prompts = [client.tokenize(text) for text in ("[greet]", "<think>")]
    body = {"prompt": prompts, "temperature": 0, "thinking_token_budget": 0, "skip_special_tokens": False}
    choices = scripted_server.call(COMPLETIONS, body, {"Authorization": f"Bearer {KEY}"})[1]["choices"]
    assert [choice["text"] for choice in choices] == ["Hello there, friend.", "</think>" + MARKUP]


def test_a_budget_that_is_not_spent_changes_nothing(ask):
    for cue in ("[think]", "[greet]"):
        assert ask(cue, thinking_token_budget=9) == ask(cue, thinking_token_budget=-1) == ask(cue)
    assert ask("[greet]", thinking_token_budget=0) == ask("[greet]")


@pytest.mark.parametrize("cue", ["[think]", "<think>"])
def test_a_grammar_starts_after_the_forced_end(ask, cue):
    choice, counted = ask(cue, thinking_token_budget=0, structured_outputs={"choice": ["yes"]})
    assert (choice["message"]["content"], choice["finish_reason"], counted) == ("yes", "stop", 0)
