"""SmolLM2 and a scripted model through all three services, with OpenAI's own client."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
import torch
import transformers

from tests.support.checkpoints import load_oracle
from tests.support.scripted import CALLS, KEY, MARKUP, THOUGHT

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
COUNTING = "One, two, three, four,"


@pytest.fixture
def client(smol_server):
    return smol_server.openai


def test_a_chat_gets_the_answer_and_logprobs_of_transformers(client, smol):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol)
    inputs = tokenizer.apply_chat_template(QUESTION, add_generation_prompt=True, return_tensors="pt")
    expected = load_oracle(smol).generate(**inputs, max_new_tokens=30, output_logits=True, return_dict_in_generate=True)
    prompt, ids = inputs.input_ids[0].tolist(), expected.sequences[0, inputs.input_ids.shape[1] :].tolist()
    reply = client.chat.completions.create(
        model="alias",
        messages=QUESTION,
        temperature=0,
        logprobs=True,
        top_logprobs=3,
        extra_body={"return_token_ids": True},
    )
    (choice,) = reply.choices
    assert (reply.model, reply.prompt_token_ids, choice.token_ids, choice.finish_reason) == (
        "smol",
        prompt,
        ids,
        "stop",
    )
    assert choice.message.content == tokenizer.decode(ids, skip_special_tokens=True)
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(prompt), len(ids))
    for entry, logits in zip(choice.logprobs.content, expected.logits, strict=True):
        values, top_ids = torch.log_softmax(logits[0], 0).topk(3)
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(values.tolist(), abs=0.05)
        assert entry.token == bytes(entry.bytes).decode() == tokenizer.decode(top_ids[0])


def test_a_streamed_chat_equals_the_whole_one(client):
    request = {"model": "smol", "messages": QUESTION, "seed": 0, "max_completion_tokens": 40, "logprobs": True}
    whole = client.chat.completions.create(**request)
    chunks = list(client.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}))
    choices = [chunk.choices[0] for chunk in chunks[:-1]]
    assert choices[0].delta.role == "assistant" and len(choices) > 2
    assert "".join(choice.delta.content for choice in choices) == whole.choices[0].message.content
    assert [e for choice in choices[1:] for e in choice.logprobs.content] == whole.choices[0].logprobs.content
    assert [choice.finish_reason for choice in choices] == [None] * (len(choices) - 1) + [
        whole.choices[0].finish_reason
    ]
    assert [chunk.usage and chunk.usage.total_tokens for chunk in chunks] == [None] * len(choices) + [
        whole.usage.total_tokens
    ]


def test_the_stream_helper_puts_the_answer_together(client):
    with client.chat.completions.stream(model="smol", messages=QUESTION, temperature=0) as stream:
        assert "Paris" in stream.get_final_completion().choices[0].message.content


def test_a_streamed_completion_equals_the_whole_one_and_has_no_usage_unasked(client):
    request = {"model": "smol", "prompt": COUNTING, "temperature": 0, "logprobs": 0}
    whole, chunks = client.completions.create(**request), list(client.completions.create(**request, stream=True))
    (choice,) = whole.choices
    assert (whole.usage.completion_tokens, choice.finish_reason) == (16, "length")
    assert "".join(chunk.choices[0].text for chunk in chunks) == choice.text == "".join(choice.logprobs.tokens)
    for name in ("token_logprobs", "text_offset", "top_logprobs"):
        assert [each for c in chunks for each in getattr(c.choices[0].logprobs, name)] == getattr(choice.logprobs, name)
    assert choice.logprobs.top_logprobs[0] == {" five": choice.logprobs.token_logprobs[0]}
    assert choice.logprobs.text_offset[:3] == [0, 5, 6]
    assert not any(chunk.usage for chunk in chunks)


def test_a_stop_string_cuts_text_ids_logprobs_and_usage(smol_server):
    reply = smol_server.complete(prompt=COUNTING, stop="x, sev", logprobs=0, max_tokens=500)
    (choice,) = reply["choices"]
    assert (choice["text"], choice["finish_reason"]) == (" five, si", "stop")
    assert choice["logprobs"]["tokens"] == [" five", ",", " six", ",", " seven"]
    assert len(choice["token_ids"]) == reply["usage"]["completion_tokens"] == 5


def test_ignore_eos_goes_past_the_end_and_special_tokens_can_be_shown(client):
    extra = {"ignore_eos": True, "skip_special_tokens": False}
    reply = client.chat.completions.create(
        model="smol", messages=QUESTION, temperature=0, max_tokens=20, extra_body=extra
    )
    assert reply.usage.completion_tokens == 20 and "<|im_end|>" in reply.choices[0].message.content


def test_answers_are_the_same_alone_together_and_from_the_cache(smol_server):
    def ask(seed):
        reply = smol_server.complete(prompt=f"Tale {seed}. " + COUNTING * seed, temperature=1, seed=seed, logprobs=2)
        return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    alone, cold = zip(*map(ask, range(8)), strict=True)
    with ThreadPoolExecutor(8) as pool:
        together, warm = zip(*pool.map(ask, range(8)), strict=True)
    assert together == alone and (cold[-1], warm[-1]) == (0, 48)


def test_unseeded_answers_differ(smol_server):
    assert len({smol_server.complete(prompt="A", temperature=2)["choices"][0]["text"] for _ in range(3)}) == 3


def test_models_are_listed_and_errors_become_the_clients_own(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [("smol", 2048), ("alias", 2048)]
    assert client.models.retrieve("alias").id == "alias"
    with pytest.raises(openai.NotFoundError, match="'other' is not served"):
        client.completions.create(model="other", prompt="A")
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model="smol", prompt="A", top_p=5, stream=True)
    assert caught.value.param == "top_p"


def test_a_huge_message_is_refused_while_another_answer_streams(client):
    stream = client.completions.create(model="smol", prompt=COUNTING, max_tokens=50, temperature=0, stream=True)
    with pytest.raises(openai.BadRequestError, match="maximum context length is 2048"):
        client.chat.completions.create(model="smol", messages=[{"role": "user", "content": "word " * 600_000}])
    assert list(stream)[-1].choices[0].finish_reason == "length"


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]


class Trip(pydantic.BaseModel):
    stops: list[Weather] = pydantic.Field(min_length=2, max_length=2)
    by_air: bool | None


@pytest.fixture
def chats(scripted_server):
    return scripted_server.openai.with_options(api_key=KEY).chat.completions


def cue(text, *later):
    return {"model": "scripted", "messages": [{"role": "user", "content": text}, *later], "seed": 1}


@pytest.mark.slow
def test_the_stream_helper_joins_the_reasoning_and_the_content_of_each_choice(chats):
    with chats.stream(**cue("[think]"), n=2) as stream:
        finished = [event.content for event in stream if event.type == "content.done"]
        messages = [choice.message for choice in stream.get_final_completion().choices]
    assert [(each.reasoning, each.content) for each in messages] == [(THOUGHT, MARKUP)] * 2 and finished == [MARKUP] * 2
    assert not hasattr(
        chats.create(**cue("[think]"), extra_body={"include_reasoning": False}).choices[0].message, "reasoning"
    )


def test_the_stream_helper_joins_parallel_calls_and_its_message_can_be_sent_back(chats):
    tools = [{"type": "function", "function": {"name": "weather", "parameters": Weather.model_json_schema()}}]
    with chats.stream(**cue("[call]"), tools=tools) as stream:
        done = [(e.name, json.loads(e.arguments)) for e in stream if e.type == "tool_calls.function.arguments.done"]
        (choice,) = stream.get_final_completion().choices
    assert (done, choice.finish_reason) == (CALLS, "tool_calls")
    results = [{"role": "tool", "tool_call_id": call.id, "content": "[greet]"} for call in choice.message.tool_calls]
    reply = chats.create(**cue("[call]", choice.message, *results), tools=tools)
    assert reply.choices[0].message.content == "Hello there, friend." and results[0] != results[1]


def test_a_turn_of_calls_with_null_content_puts_no_none_in_the_prompt(tiny_server):
    calls = [{"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}]
    turns = [{"role": "assistant", "content": None, "tool_calls": calls}, {"role": "tool", "content": "7"}]
    ids = tiny_server.call("/tokenize", {"messages": [*QUESTION, *turns]})[1]["tokens"]
    prompt = tiny_server.call("/detokenize", {"tokens": ids})[1]["prompt"]
    assert '"f"' in prompt and "None" not in prompt and "null" not in prompt


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")  # The client's own, about its `parsed`.
@pytest.mark.parametrize("as_tool", [False, True])
def test_parse_gives_a_pydantic_model_streamed_or_not_and_its_message_can_be_sent_back(chats, as_tool):
    tool = {"tools": [openai.pydantic_function_tool(Trip)], "tool_choice": "required"}
    request = cue("Where?") | (tool if as_tool else {"response_format": Trip})
    with chats.stream(**request) as stream:
        messages = [each.choices[0].message for each in (chats.parse(**request), stream.get_final_completion())]
    whole, streamed = (each.tool_calls[0].function.parsed_arguments if as_tool else each.parsed for each in messages)
    assert isinstance(whole, Trip) and whole == streamed
    later = cue("Where?", *messages, {"role": "user", "content": "[greet]"})
    assert chats.create(**later).choices[0].message.content == "Hello there, friend."
    with pytest.raises(openai.LengthFinishReasonError):
        chats.parse(**request, max_tokens=3)
