"""What the HTTP routes accept and refuse. The tiny model has 258 tokens and a context of 64."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from openai import types

from tests.support.checkpoints import EOS
from tokenyard.common.errors import RequestError
from tokenyard.common.requests.limits import check_sampling
from tokenyard.router.http.openai.declarations import ChatRequest, CompletionRequest
from tokenyard.router.http.openai.requests import parse_chat, parse_completion
from tokenyard.router.http.reading.body import decode_json
from tokenyard.router.http.reading.ignored import IgnoredFields

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HI = {"role": "user", "content": "hi"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
TOOL = {"type": "function", "function": {"name": "f"}}
BAD_ANYWHERE = {
    "temperature": [-1, "hot", True, 1e39],
    "top_p": [5, 0],
    "top_k": [-2, 1.5, 2**31],
    "min_p": [1.1],
    "max_tokens": [-1, 0, 64, 10**30],
    "seed": [2**63, "one"],
    "presence_penalty": [2.1],
    "frequency_penalty": [-3],
    "repetition_penalty": [0],
    "logit_bias": [{"258": 1}, {"-1": 1}, {"x": 1}, {"1": 101}, [1], {str(2**40): 1}],
    "stop": ["", [1], ["x"] * 65, "x" * 1025],
    "stop_token_ids": [[258], [-1], [1] * 1025],
    "allowed_token_ids": [[], [258]],
    "stream": ["yes"],
    "n": [0, 129],
    "echo": [2],
    "min_tokens": [-1, 62],
    "truncate_prompt_tokens": [0, -2],
    "prompt_logprobs": [-1, 21],
    "bad_words": [[""], ["x"] * 1025, "x"],
    "best_of": [2],
    "request_id": ["x" * 257],
    "tools": [[{"type": "function"}]],
    "response_format": ["json"],
    "thinking_token_budget": [-2, 5],
}
BAD = [
    *((COMPLETIONS, {"prompt": "hi", key: value}, key) for key, values in BAD_ANYWHERE.items() for value in values),
    *((CHAT, {"messages": [HI], key: values[0]}, key) for key, values in BAD_ANYWHERE.items() if key != "tools"),
    *(
        (COMPLETIONS, {"prompt": p}, "prompt")
        for p in (None, "", [], [""], [[]], ["Oak", ""], [258], [-1], [1, "a"], 7)
    ),
    *((COMPLETIONS, {"prompt": p}, "prompt") for p in ([1] * 64, "x" * 70, "x" * 100_000, [2**31], [[[1]]])),
    (COMPLETIONS, {"prompt": "hi", "logprobs": 21}, "logprobs"),
    (CHAT, {"messages": [HI], "max_tokens": -5, "max_completion_tokens": 5}, "max_tokens"),
    (CHAT, {"messages": []}, "messages"),
    (CHAT, {"messages": [{}] * 4097}, "messages"),
    (CHAT, {"messages": ["hi"]}, "messages[0]"),
    (CHAT, {"messages": [HI, {"role": "<|im_end|>", "content": "hi"}]}, "messages[1].role"),
    (CHAT, {"messages": [{"role": "user"}]}, "messages[0].content"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0].image_url"),
    (CHAT, {"messages": [{"role": "user", "content": "refuse"}]}, "messages"),
    (CHAT, {"messages": [HI], "top_logprobs": 2}, "top_logprobs"),
    (CHAT, {"messages": [HI], "logprobs": True, "top_logprobs": 21}, "top_logprobs"),
    (CHAT, {"messages": [HI], "max_completion_tokens": 0}, "max_completion_tokens"),
    (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0]"),
    (CHAT, {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, "messages[0].content[0].type"),
    (CHAT, {"messages": [HI], "tools": [TOOL, TOOL]}, "tools[1].function.name"),
    (CHAT, {"messages": [HI], "tool_choice": "required"}, "tool_choice"),
    (CHAT, {"messages": [HI], "tool_choice": TOOL}, "tool_choice"),
    (CHAT, {"messages": [HI], "continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
    (CHAT, {"messages": [HI], "response_format": {"type": "json_schema"}}, "response_format.json_schema"),
    (CHAT, {"messages": [HI], "structured_outputs": {"regex": "("}}, "structured_outputs.regex"),
    (CHAT, {"messages": [HI], "structured_outputs": {"regex": "a"}, "guided_choice": ["a"]}, "guided_choice"),
    (COMPLETIONS, {"prompt": ["hi"] * 9, "n": 128}, "n"),
    (COMPLETIONS, {"prompt": ["hi", "x" * 70]}, "prompt"),
    (COMPLETIONS, {"prompt": "hi", "echo": True, "max_tokens": -1}, "max_tokens"),
    ("/tokenize", b"{}", "prompt"),
    ("/tokenize", b'{"messages": []}', "messages"),
    ("/tokenize", b'{"prompt": "a", "messages": [{"role": "user", "content": "a"}]}', "messages"),
    *(("/detokenize", b'{"tokens": [%d]}' % token, "tokens") for token in (-1, 258, 2**31)),
    *((CHAT, raw, "body") for raw in (b"", b"{", b"[]", b'{"a": "\xff"}', b'{"a": "\\ud800"}', b"[" * 100_000)),
]


@pytest.mark.parametrize(("path", "body", "field"), BAD, ids=lambda value: ascii(value)[:50])
def test_a_bad_request_gets_a_400_that_names_the_field_and_the_next_one_works(tiny_server, path, body, field):
    status, reply = tiny_server.call(path, {"stream": True} | body if isinstance(body, dict) else body)
    assert (status, reply["error"]["param"]) == (400, field)
    assert reply["error"]["message"].startswith(f"{field}: ")
    assert tiny_server.complete(prompt="hi", max_tokens=1)["usage"]["completion_tokens"] == 1


def test_the_context_can_be_filled_exactly(tiny_server):
    request = {"prompt": [1] * 10, "ignore_eos": True}
    assert tiny_server.complete(**request, max_tokens=54)["usage"]["total_tokens"] == 64
    for stream in (False, True):
        status, reply = tiny_server.call(COMPLETIONS, request | {"max_tokens": 55, "stream": stream})
        assert status == 400
        assert "is 64 tokens, and the request needs 65 (10 in the prompt and 55" in reply["error"]["message"]
    assert tiny_server.complete(prompt=[1] * 63)["usage"]["total_tokens"] == 64
    assert tiny_server.call(CHAT, {"messages": [HI], "ignore_eos": True})[1]["usage"]["total_tokens"] == 64


def test_other_faults_are_json_too(tiny_server):
    assert tiny_server.call("/v1/nothing")[1]["error"]["code"] == 404
    assert tiny_server.call(COMPLETIONS)[1]["error"]["code"] == 405
    assert tiny_server.call(COMPLETIONS, b"", {"Content-Length": str(17 << 20)})[1]["error"]["code"] == 413


def test_null_means_absent_and_harmless_values_are_accepted(tiny_server):
    plain = tiny_server.complete(prompt="hi")["choices"]
    nulls = dict.fromkeys([*BAD_ANYWHERE.keys() - {"temperature"}, "model", "logprobs", "stream_options"])
    assert tiny_server.complete(prompt=["hi"], **nulls)["choices"] == plain
    harmless = {"n": 1, "echo": False, "tools": [], "user": "someone", "stop": [], "logit_bias": {}, "top_k": -1}
    assert tiny_server.complete(prompt=[plain[0]["prompt_token_ids"]], **harmless)["choices"] == plain


@pytest.mark.parametrize(("path", "declaration"), [(COMPLETIONS, CompletionRequest), (CHAT, ChatRequest)])
def test_every_optional_field_may_be_null_and_a_field_that_we_lack_is_refused_by_name(tiny_server, path, declaration):
    base = {"seed": 1, "max_tokens": 2} | ({"messages": [HI]} if path == CHAT else {"prompt": "hi"})
    plain = tiny_server.call(path, base)[1]["choices"]
    nulls = dict.fromkeys([*declaration.model_fields, *declaration.unsupported])
    harmless = {name: values[0] for name, values in declaration.unsupported.items() if values}
    for fields in (nulls, harmless):
        assert tiny_server.call(path, fields | base)[1]["choices"] == plain
    for name in declaration.unsupported:
        assert tiny_server.call(path, base | {name: "x"})[1]["error"]["message"].startswith(
            f"{name}: Tokenyard does not support this"
        )


@pytest.mark.parametrize("field", ["max_tokens", "min_tokens", "n", "top_k", "seed", "logprobs", "priority"])
def test_an_integer_may_be_written_with_a_point(tiny_server, field):
    whole, pointed = (tiny_server.complete(prompt="hi", **{field: value})["choices"] for value in (2, 2.0))
    assert whole == pointed
    for value in (2.5, 1e30):
        assert tiny_server.call(COMPLETIONS, {"prompt": "hi", field: value})[1]["error"]["param"] == field


def test_numbers_and_booleans_may_be_written_as_text(tiny_server):
    typed, as_text = {"max_tokens": 3, "top_p": 0.5, "echo": True}, {"max_tokens": "3", "top_p": "0.5", "echo": "true"}
    assert (
        tiny_server.complete(prompt="1", **as_text)["choices"] == tiny_server.complete(prompt="1", **typed)["choices"]
    )


def test_openais_defaults_are_accepted_when_written_out(tiny_server):
    defaults = {"service_tier": "auto", "verbosity": "medium", "store": False, "prompt_cache_retention": "in_memory"}
    assert tiny_server.call(CHAT, {"messages": [HI], "max_tokens": 1} | defaults)[0] == 200


@pytest.mark.parametrize(
    ("path", "shape", "place"),
    [
        (COMPLETIONS, types.completion_create_params.CompletionCreateParamsStreaming, lambda f: {"prompt": "hi"} | f),
        (CHAT, types.chat.completion_create_params.CompletionCreateParamsStreaming, lambda f: {"messages": [HI]} | f),
        (CHAT, types.chat.ChatCompletionAssistantMessageParam, lambda f: {"messages": [HI | f]}),
        (
            CHAT,
            types.chat.ChatCompletionStreamOptionsParam,
            lambda f: {"messages": [HI], "stream": True, "stream_options": f},
        ),
    ],
)
def test_no_field_of_openais_is_called_unknown(path, shape, place):
    logged = []
    for field in shape.__annotations__:
        with contextlib.suppress(RequestError):
            parse = parse_chat if path == CHAT else parse_completion
            parse(place({field: [0.5]}), IgnoredFields(logged.append))
    assert not [line for line in logged if "unknown" in line]


@pytest.mark.parametrize(("field", "value"), [("top_p", 1.0000001), ("top_p", 1.1), ("top_p", 50), ("top_k", -1234567)])
def test_a_number_out_of_range_is_quoted_as_it_was_sent(tiny_server, field, value):
    assert tiny_server.call(COMPLETIONS, {"prompt": "hi", field: value})[1]["error"]["message"].endswith(f"not {value}")


@pytest.mark.parametrize(("skip", "text"), [(True, ""), (False, "</s>")])
def test_a_special_stop_token_is_included_only_if_special_tokens_are(tiny_server, skip, text):
    request = {"logit_bias": {EOS: 100}, "include_stop_str_in_output": True, "skip_special_tokens": skip}
    assert tiny_server.complete(prompt="hi", **request)["choices"][0]["text"] == text


def test_text_parts_and_null_content_reach_the_template_as_text(tiny_server):
    def prompt(*messages):
        return tiny_server.call(CHAT, {"messages": messages, "max_tokens": 1, "return_token_ids": True})[1][
            "prompt_token_ids"
        ]

    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    for role in ("system", "developer", "user", "assistant", "tool"):
        assert prompt({"role": role, "content": parts}) == prompt({"role": role, "content": "a\nb"})
    assert prompt({"role": "assistant", "content": None, "tool_calls": []}) == prompt(
        {"role": "assistant", "content": ""}
    )


def test_the_embeddings_spare_rows_are_never_sampled(tiny_server):
    for seed in range(4):
        reply = tiny_server.complete(prompt=[1], temperature=100, seed=seed, max_tokens=60, ignore_eos=True)
        assert max(reply["choices"][0]["token_ids"]) <= EOS


def test_an_end_token_stops_the_answer_and_adds_no_text(tiny_server):
    for request in (
        {"logit_bias": {EOS: 100}},
        {"allowed_token_ids": [65], "stop_token_ids": [65], "ignore_eos": True},
    ):
        (choice,) = tiny_server.complete(prompt="hi", **request)["choices"]
        assert (choice["text"], len(choice["token_ids"]), choice["finish_reason"]) == ("", 1, "stop")


def test_parts_of_characters_keep_distinct_names_in_logprobs(tiny_server):
    top = tiny_server.complete(prompt="hi", logprobs=20, max_tokens=1)["choices"][0]["logprobs"]["top_logprobs"][0]
    assert len(top) == 20 and any(name.startswith("bytes:\\x") for name in top)


KEYS = st.sampled_from(
    [*BAD_ANYWHERE, "prompt", "messages", "role", "content", "type", "text", "logprobs", "model", "1"]
)
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
)


@given(st.dictionaries(KEYS, JSON, max_size=3))
def test_any_json_is_either_understood_or_refused_by_field(body):
    for parse, base in ((parse_completion, {"prompt": "hi"}), (parse_chat, {"messages": [HI]})):
        try:
            request = parse(decode_json(json.dumps(base | body).encode()), IgnoredFields(print)).prompts[0]
            check_sampling(request.sampling, 258)
        except RequestError as error:
            assert error.field
        else:
            assert request.prompt or request.token_ids or request.messages


def test_the_ports_that_kubernetes_puts_in_the_environment_are_ignored(tiny_server):
    variables = tiny_server.process.children()["router"].environ()
    assert all(variables[name].startswith("tcp://") for name in ("VLLM_PORT", "TOKENYARD_PORT"))
    assert tiny_server.complete(prompt="hi", max_tokens=1)["choices"]


@pytest.mark.parametrize("path", ["/v1/completions", "/v1/chat/completions"])
def test_every_chunk_keeps_its_envelope_whatever_the_text(tiny_server, path):
    is_chat = "chat" in path
    prompt = {"messages": [{"role": "user", "content": "hi"}]} if is_chat else {"prompt": "hi"}
    marks = tiny_server.call("/tokenize", {"prompt": '"?\\\n', "add_special_tokens": False})[1]["tokens"]
    body = prompt | {"n": 2, "seed": 1, "max_tokens": 24, "allowed_token_ids": marks, "request_id": '"?"'}
    whole, chunks = tiny_server.call(path, body)[1], tiny_server.call(path, body | {"stream": True})[1]
    texts = ["", ""]
    for chunk in chunks:
        (choice,) = chunk["choices"]
        assert (chunk["id"], chunk["model"], choice["logprobs"]) == (whole["id"], "tiny", None)
        texts[choice["index"]] += choice["delta"]["content"] if is_chat else choice["text"]
    assert texts == [each["message"]["content"] if is_chat else each["text"] for each in whole["choices"]]
