"""SmolLM2 through all three services, with OpenAI's own client."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import transformers

from tests.support.checkpoints import load_oracle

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
