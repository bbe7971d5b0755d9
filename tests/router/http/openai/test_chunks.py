"""A slow reader's tokens are joined into one delta. Whatever that holds, its chunks have the shape of OpenAI's."""

import itertools
from types import SimpleNamespace

import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat import ChatCompletionChunk

from tokenyard.protocol.common_pb2 import ToolCall
from tokenyard.protocol.tokenizer_pb2 import OpenAnswer
from tokenyard.protocol.worker_pb2 import WorkRequest
from tokenyard.router.http.openai.chat_responder import ChatResponder
from tokenyard.router.http.openai.declarations import ChatRequest, Message
from tokenyard.router.records.delta import Delta
from tokenyard.router.records.prompt import Prompt
from tokenyard.router.records.request import RequestRecord

STEPS = [
    {"reasoning": "Hm"},
    {"text": "So"},
    {"tool_calls": [ToolCall(index=0, id="a", name="f", arguments='{"n"')]},
    {"tool_calls": [ToolCall(index=0, arguments=": 1}")]},
    {"tool_calls": [ToolCall(index=1, id="b", name="g", arguments="{}")], "finish_reason": "tool_calls"},
]


def chunks_of(cuts):
    record = RequestRecord(SimpleNamespace(id="chatcmpl-1"), None)
    record.begin([Prompt(WorkRequest(prompt_ids=[1]), OpenAnswer())], 1, itertools.count())
    responder = ChatResponder(ChatRequest(messages=[Message(role="user")], stream=True, return_token_ids=True), record)
    chunks = responder.opening()
    for start, end in itertools.pairwise([0, *cuts, len(STEPS)]):
        delta = Delta()
        for token in range(start, end):
            delta.extend(Delta(token_ids=[token], **STEPS[token]))
        chunks += responder.chunks(record.answers[0], delta)
    return chunks


@pytest.mark.parametrize("cuts", [c for count in range(5) for c in itertools.combinations(range(1, 5), count)], ids=str)
def test_a_chunk_says_one_thing_and_openais_helper_sees_each_call_end(cuts):
    chunks, state = chunks_of(cuts), ChatCompletionStreamState()
    events = [event for chunk in chunks for event in state.handle_chunk(ChatCompletionChunk(**chunk))]
    done = [(event.name, event.arguments) for event in events if event.type == "tool_calls.function.arguments.done"]
    message = state.get_final_completion().choices[0].message
    assert (message.reasoning, message.content, done) == ("Hm", "So", [("f", '{"n": 1}'), ("g", "{}")])

    _, *choices, last = (chunk["choices"][0] for chunk in chunks)
    assert (last["delta"], last["finish_reason"]) == ({"content": ""}, "tool_calls")
    assert [token for choice in (*choices, last) for token in choice["token_ids"]] == list(range(len(STEPS)))
    for choice in choices:
        assert len(choice["delta"].keys() - {"reasoning_content"}) == 1 and not choice["finish_reason"]
        if calls := choice["delta"].get("tool_calls"):
            assert len(calls) == 1 and ("id" in calls[0]) != bool(calls[0]["function"]["arguments"])
