"""gpt-oss's own template on a tiny random model, through real services and the `openai` client, with no flag."""

import json

import jsonschema
import pytest

from tests.support.parsed_answers import closed
from tests.support.servers import Processes
from tests.support.templates import copy_with_template, published_templates

MARKERS = ["<|start|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|end|>", "<|call|>", "<|return|>"]
SCHEMA = closed(city={"type": "string", "maxLength": 5}, days={"enum": [3, 4]})
ASK = [{"role": "user", "content": "Go"}]


@pytest.fixture(scope="module")
def served(tiny, tmp_path_factory):
    """The client, and each marker's id."""
    folder = tmp_path_factory.mktemp("harmony")
    backend = copy_with_template(tiny, folder, published_templates()["gptoss"], MARKERS)
    with Processes() as processes:
        worker = processes.service("worker", folder, "--served-model-name=tiny", "--max-model-len=1024")
        front = processes.router(processes.service("tokenizer", folder).address, worker.address)
        front.await_health(200)
        yield front.openai, {text: backend.token_to_id(text) for text in (*MARKERS, "a", "f")}


def ask(client, **request):
    """The choice and the usage. A stream must add up to the same."""
    request = {"model": "tiny", "messages": ASK, "seed": 0} | request
    whole = client.chat.completions.create(**request)
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion().choices[0].message
    message = whole.choices[0].message
    assert (streamed.content or "", getattr(streamed, "reasoning", None)) == (
        message.content or "",
        getattr(message, "reasoning", None),
    )
    assert [each.function.arguments for each in streamed.tool_calls or ()] == [
        each.function.arguments for each in message.tool_calls or ()
    ]
    return whole.choices[0], whole.usage


def test_structured_output_comes_after_a_budget_of_reasoning(served):
    client, ids = served
    wanted = {"type": "json_schema", "json_schema": {"name": "any", "schema": SCHEMA}}
    bias = {ids["a"]: 100, ids["<|end|>"]: -100}  # It starts the word "analysis", and then fills that channel.
    choice, usage = ask(client, response_format=wanted, logit_bias=bias, extra_body={"thinking_token_budget": 6})
    jsonschema.validate(json.loads(choice.message.content), SCHEMA)
    assert (choice.message.reasoning, usage.completion_tokens_details.reasoning_tokens) == ("a" * 6, 6)


def test_a_forced_call_comes_back_as_a_call_and_can_be_sent_again(served):
    client, ids = served
    request = {
        "tools": [{"type": "function", "function": {"name": "get", "parameters": SCHEMA}}],
        "tool_choice": "required",
    }
    choice, _ = ask(client, logit_bias={ids["<|end|>"]: 100}, **request)
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name, choice.message.content) == ("tool_calls", "get", None)
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)
    history = [*ASK, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Mild."}]
    assert ask(client, messages=history, logit_bias={ids["<|end|>"]: 100}, **request)[0].finish_reason == "tool_calls"


@pytest.mark.parametrize("marker", ["<|call|>", "<|return|>"])
def test_the_formats_last_tokens_end_an_answer_though_the_config_lacks_them(served, marker):
    choice, usage = ask(served[0], logit_bias={served[1][marker]: 100})
    assert (choice.finish_reason, usage.completion_tokens, choice.message.content or "") == ("stop", 1, "")
