"""Each field does its work, and the same work through chat, completions and gRPC, streamed or whole."""

import json
import re
import uuid
from dataclasses import dataclass, field

import jsonschema
import pytest
import torch

import tokenyard
from tests.support.checkpoints import BOS, EOS, load_oracle
from tests.support.parsed_answers import closed
from tests.support.scripted import KEY
from tokenyard.protocol import inference_pb2 as api

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
HI = [{"role": "user", "content": "hi"}]
PROMPT, PROMPT_TOKENS = "user:hi;assistant:", 19  # What the tiny model's template makes of it, after BOS.
A, B, C = 64, 65, 66  # The ids of those letters, in lower case.
SCHEMA = closed(up={"type": "boolean"})


@dataclass
class Choice:
    text: str = ""
    token_ids: list = field(default_factory=list)
    finish_reason: str = ""
    logprobs: list = field(default_factory=list)  # For each token: its own, then those of the likeliest.


@dataclass
class Reply:
    choices: dict = field(default_factory=dict)
    prompt_logprobs: list = field(default_factory=list)  # The first choice's.
    usage: tuple = ()

    def add(self, index, text, token_ids, finish_reason, logprobs):
        choice = self.choices.setdefault(index, Choice())
        assert not choice.finish_reason
        choice.text, choice.finish_reason = choice.text + text, finish_reason or ""
        choice.token_ids += token_ids
        choice.logprobs += logprobs


def over_http(front, path, body, stream=False):
    streaming = {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
    status, answered = front.call(path, body | streaming | {"return_token_ids": True})
    assert status == 200, answered
    reply, chunks = Reply(), answered if stream else [answered]
    for chunk in chunks:
        for choice in chunk["choices"]:
            given = choice["logprobs"] or {}
            if path == CHAT:
                text, entries = (choice.get("message") or choice["delta"])["content"], given.get("content", ())
                logprobs = [[each["logprob"] for each in (entry, *entry["top_logprobs"])] for entry in entries]
            else:
                text, entries = (
                    choice["text"],
                    zip(*(given.get(k, ()) for k in ("token_logprobs", "top_logprobs")), strict=True),
                )
                logprobs = [[own, *list(top.values())[: body["logprobs"]]] for own, top in entries]
            reply.add(choice["index"], text, choice["token_ids"], choice["finish_reason"], logprobs)
            if scores := chunk.pop("prompt_logprobs", None) or (not choice["index"] and choice.get("prompt_logprobs")):
                assert scores[0] is None and not reply.prompt_logprobs
                reply.prompt_logprobs = [
                    [int(token), own["logprob"], own["rank"]]
                    for token, own in (next(iter(each.items())) for each in scores[1:])
                ]
    (usage,) = [chunk["usage"] for chunk in chunks if chunk["usage"]]
    reply.usage = usage["prompt_tokens"], usage["completion_tokens"], usage["total_tokens"]
    return reply


def over_grpc(front, fields, **given):
    sampling = {
        name: value for name, value in fields.items() if name not in api.GenerateRequest.DESCRIPTOR.fields_by_name
    }
    beside = {name: value for name, value in fields.items() if name not in sampling}
    reply, deltas = Reply(), list(front.grpc.Generate(api.GenerateRequest(sampling=sampling, **beside, **given)))
    for delta in deltas:
        logprobs = [[each.logprob for each in (entry.chosen, *entry.top)] for entry in delta.logprobs]
        reply.add(delta.index, delta.text, delta.token_ids, delta.finish_reason, logprobs)
        if delta.index == 0:
            reply.prompt_logprobs += [
                [e.chosen.token_id, e.chosen.logprob, e.chosen.rank] for e in delta.prompt_logprobs
            ]
    (usage,) = [delta.usage for delta in deltas if delta.HasField("usage")]
    reply.usage = usage.prompt_tokens, usage.completion_tokens, usage.total_tokens
    return reply


@pytest.fixture
def ask(tiny_server):
    """Gives the reply on which every API agrees. `http` and `grpc` are for fields that they name differently."""

    def ask(http=(), grpc=(), **fields):
        fields = {"seed": 1, "max_tokens": 8} | fields
        chat = fields | dict(http) | {"messages": HI}
        chat["max_completion_tokens"] = chat.pop("max_tokens")
        if "logprobs" in fields:
            chat |= {"logprobs": True, "top_logprobs": fields["logprobs"] or None}
        expected = over_grpc(tiny_server, fields | dict(grpc), messages=HI)
        for stream in (False, True):
            assert over_http(tiny_server, CHAT, chat, stream) == expected
            assert over_http(tiny_server, COMPLETIONS, fields | dict(http) | {"prompt": PROMPT}, stream) == expected
        return expected

    return ask


def test_n_choices_differ_begin_with_the_plain_one_and_count_their_prompt_once(ask):
    three = ask(n=3, ignore_eos=True, logprobs=1)
    assert len({tuple(choice.token_ids) for choice in three.choices.values()}) == 3
    assert three.choices[0] == ask(ignore_eos=True, logprobs=1).choices[0]
    assert three.usage == (PROMPT_TOKENS, 24, PROMPT_TOKENS + 24)


@pytest.mark.parametrize("prompts", [["Oak", "Elm tree"], [[1, 2, 3, 4], [5] * 9]], ids=["texts", "ids"])
def test_each_of_several_prompts_gets_the_choices_that_it_would_get_alone(tiny_server, prompts):
    def complete(prompt, stream=False):
        body = {"prompt": prompt, "n": 3, "seed": 0, "max_tokens": 8, "ignore_eos": True}
        return over_http(tiny_server, COMPLETIONS, body, stream)

    both = complete(prompts)
    assert both.choices == dict(enumerate(choice for each in prompts for choice in complete(each).choices.values()))
    assert both == complete(prompts, stream=True) and both.usage == (13, 48, 61)
    for reply in (both, complete(prompts[:1] * 2)):
        assert len({tuple(choice.token_ids) for choice in reply.choices.values()}) == 6


def test_a_seed_of_minus_one_is_drawn_and_other_negative_ones_are_kept(ask, tiny_server):
    fields = {"prompt": "Oak", "seed": -1, "max_tokens": 16, "temperature": 9, "ignore_eos": True}
    assert over_http(tiny_server, COMPLETIONS, fields) != over_http(tiny_server, COMPLETIONS, fields)
    assert over_grpc(tiny_server, fields) != over_grpc(tiny_server, fields)
    ask(seed=-2)


@pytest.mark.parametrize("alternatives", [0, 3])
def test_logprobs_have_the_chosen_token_and_as_many_alternatives_as_asked(ask, alternatives):
    (choice,) = ask(logprobs=alternatives, ignore_eos=True).choices.values()
    assert [len(entry) for entry in choice.logprobs] == [1 + alternatives] * 8


ONLY_A = {"allowed_token_ids": [A]}
MOSTLY_A = {"logit_bias": {A: 100, B: 50}}


@pytest.mark.parametrize(
    ("fields", "text", "token_ids", "finish_reason"),
    [
        (ONLY_A, "a" * 8, [A] * 8, "length"),
        (ONLY_A | {"stop": ["aaa"]}, "", [A] * 3, "stop"),
        (ONLY_A | {"stop": ["aaa"], "include_stop_str_in_output": True}, "aaa", [A] * 3, "stop"),
        (ONLY_A | {"stop": ["aaa"], "min_tokens": 4}, "aa", [A] * 5, "stop"),
        (ONLY_A | {"stop": ["a" * 9]}, "a" * 8, [A] * 8, "length"),
        (MOSTLY_A | {"stop_token_ids": [A]}, "", [A], "stop"),
        (MOSTLY_A | {"stop_token_ids": [A], "include_stop_str_in_output": True}, "a", [A], "stop"),
        (MOSTLY_A | {"stop_token_ids": [A], "min_tokens": 2}, "bb", [B, B, A], "stop"),
        (MOSTLY_A | {"bad_words": ["aaa"]}, "aabaabaa", [A, A, B, A, A, B, A, A], "length"),
        ({"logit_bias": {EOS: 100, C: 50}, "min_tokens": 3}, "ccc", [C, C, C, EOS], "stop"),
        ({"allowed_token_ids": [EOS], "ignore_eos": True}, "", [EOS] * 8, "length"),
        ({"allowed_token_ids": [BOS], "skip_special_tokens": False}, "<s>" * 8, [BOS] * 8, "length"),
    ],
    ids=str,
)
def test_fields_that_shape_and_end_an_answer(ask, fields, text, token_ids, finish_reason):
    assert ask(**fields).choices == {0: Choice(text, token_ids, finish_reason)}


@pytest.mark.parametrize(("kept", "max_tokens", "expected"), [(5, 8, 5), (50, 8, PROMPT_TOKENS), (-1, 54, 10)])
def test_truncation_keeps_the_end_of_the_prompt(ask, tiny_server, kept, max_tokens, expected):
    ids = tiny_server.call("/tokenize", {"prompt": PROMPT})[1]["tokens"]
    plain = over_grpc(tiny_server, {"seed": 1, "max_tokens": max_tokens}, token_ids=ids[-expected:])
    assert ask(truncate_prompt_tokens=kept, max_tokens=max_tokens) == plain and plain.usage[0] == expected


def test_the_tokenizers_own_special_tokens_can_be_left_out(tiny_server):
    for add, count in ((True, 4), (False, 3)):
        fields = {"prompt": "Oak", "add_special_tokens": add, "seed": 1, "max_tokens": 2}
        reply = over_http(tiny_server, COMPLETIONS, fields)
        assert reply == over_grpc(tiny_server, fields) and reply.usage[0] == count


def test_a_prompts_logprobs_are_those_of_transformers_and_an_echo_has_them(ask, tiny, tiny_server):
    ids, logprobs, ranks = zip(*ask(prompt_logprobs=2, n=2).prompt_logprobs, strict=True)
    with torch.no_grad():
        expected = load_oracle(tiny)(torch.tensor([[BOS, *ids]])).logits[0, :-1].log_softmax(-1)
    assert list(logprobs) == pytest.approx(expected[range(len(ids)), ids].tolist(), abs=0.05)
    assert len(ids) == PROMPT_TOKENS - 1 and sorted(ranks)[0] >= 1 and len(set(ranks)) > 1

    request = {"prompt": PROMPT, "echo": True, "logprobs": 1, "max_tokens": 0}
    reply, (chunk,) = tiny_server.complete(**request), tiny_server.complete(**request, stream=True)
    (choice,) = reply["choices"]
    assert (choice["text"], choice["finish_reason"], reply["usage"]["completion_tokens"]) == (PROMPT, "length", 0)
    assert choice["logprobs"]["tokens"] == ["<s>", *PROMPT] and choice["logprobs"]["text_offset"] == [0, *range(18)]
    assert choice["logprobs"]["token_logprobs"] == [None, *logprobs] and chunk["choices"] == [choice]
    scored = over_grpc(tiny_server, {"prompt": PROMPT, "prompt_logprobs": 0, "max_tokens": 0})
    assert tuple(logprob for _, logprob, _ in scored.prompt_logprobs) == logprobs


@pytest.mark.parametrize(
    ("path", "fields", "texts"),
    [
        (COMPLETIONS, {"prompt": ["Oak", "Elm"], "n": 2}, ["Oakaa", "Oakaa", "Elmaa", "Elmaa"]),
        (COMPLETIONS, {"prompt": [B, C]}, ["bcaa"]),
        (COMPLETIONS, {"prompt": "Oak", "truncate_prompt_tokens": 2}, ["akaa"]),
        (CHAT, {"messages": HI}, ["aa"]),
        (CHAT, {"messages": [*HI, {"role": "assistant", "content": "Ye"}], "continue_final_message": True}, ["Yeaa"]),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_an_echo_comes_before_each_choice(tiny_server, path, fields, texts, stream):
    reply = over_http(tiny_server, path, fields | ONLY_A | {"echo": True, "max_tokens": 2}, stream)
    assert {index: choice.text for index, choice in reply.choices.items()} == dict(enumerate(texts))


@pytest.mark.parametrize(
    ("name", "grpc", "value", "pattern"),
    [
        ("regex", {"regex": "[x-z]{3}"}, "[x-z]{3}", "[x-z]{3}"),
        ("choice", {"choice": {"texts": ["yes", "no"]}}, ["yes", "no"], "yes|no"),
        ("grammar", {"grammar": 'root ::= "<" [0-9] ">"'}, 'root ::= "<" [0-9] ">"', r"<\d>"),
        ("json", {"json_schema": json.dumps(SCHEMA)}, SCHEMA, r'{\s*"up"\s*:\s*(true|false)\s*}'),
        ("json_object", {"json_object": True}, True, r"{\s*}"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isidentifier() else "",
)
def test_every_alias_of_a_structured_output_gives_the_same_answer(ask, name, grpc, value, pattern):
    aliases = [{"structured_outputs": {name: value}}, {f"guided_{name}": value}]
    if name == "json_object":
        aliases[1] = {"response_format": {"type": "json_object"}}
    if name == "json":
        aliases.append({"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": value}}})
    for alias in aliases:
        reply = ask(alias, {"structured_output": grpc}, max_tokens=40, logit_bias={ord("}") - ord("!"): 100})
        assert re.fullmatch(pattern, reply.choices[0].text) and reply.choices[0].finish_reason == "stop"


@pytest.mark.parametrize("length", [15, 16, 17, 32, 33])
def test_a_prompt_at_the_edge_of_a_block_gets_the_same_answer_from_the_cache(tiny_server, length):
    request = {"prompt": list(range(length)), "logprobs": 1, "cache_salt": uuid.uuid4().hex}
    cold, warm = tiny_server.complete(**request), tiny_server.complete(**request)
    cached = [each["usage"]["prompt_tokens_details"]["cached_tokens"] for each in (cold, warm)]
    assert cold["choices"] == warm["choices"] and cached == [0, (length - 1) // 16 * 16]
    *_, last = tiny_server.grpc.Generate(api.GenerateRequest(token_ids=range(length), cache_salt=request["cache_salt"]))
    assert last.usage.cached_tokens == cached[1]


def test_each_chunk_can_have_its_choices_usage_so_far(tiny_server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    *chunks, last = tiny_server.complete(prompt="Oak", n=2, **ONLY_A, stream=True, stream_options=options)
    counts = [0, 0]
    for chunk in chunks:
        (choice,) = chunk["choices"]
        counts[choice["index"]] += len(choice["token_ids"])
        assert (chunk["usage"]["prompt_tokens"], chunk["usage"]["completion_tokens"]) == (4, counts[choice["index"]])
    assert (counts, last["choices"], last["usage"]["completion_tokens"]) == ([16, 16], [], 32)


@pytest.mark.parametrize(
    ("server", "options", "text"),
    [
        ("tiny_server", {}, "<s>user:hi;assistant:Ye;assistant:"),
        ("tiny_server", {"add_generation_prompt": False}, "<s>user:hi;assistant:Ye;"),
        ("tiny_server", {"continue_final_message": True}, "<s>user:hi;assistant:Ye"),
        ("scripted_server", {"chat_template_kwargs": {"greeting": "Hej"}}, "Hej;user:hi;assistant:Ye"),
    ],
)
def test_a_chats_options_shape_its_prompt_and_tokenize_gives_that_prompt(request, server, options, text):
    front, key = request.getfixturevalue(server), {"authorization": f"Bearer {KEY}"}
    messages = [*HI, {"role": "assistant", "content": "Ye"}]
    body = {"messages": messages} | options
    ids = front.call(CHAT, body | {"max_tokens": 1, "return_token_ids": True}, key)[1]["prompt_token_ids"]
    assert front.call("/detokenize", {"tokens": ids}, key) == (200, {"prompt": text})
    assert front.call("/tokenize", body, key)[1]["tokens"] == ids
    chat = {name: json.dumps(value) if isinstance(value, dict) else value for name, value in options.items()}
    asked, metadata = {"messages": messages, "chat": chat}, list(key.items())
    assert front.grpc.Tokenize(api.TokenizeRequest(**asked), metadata=metadata).token_ids == ids
    (delta,) = front.grpc.Generate(api.GenerateRequest(**asked, sampling={"max_tokens": 1}), metadata=metadata)
    assert delta.usage.prompt_tokens == len(ids)


def test_tokenize_names_each_token_and_detokenize_can_skip_special_ones(tiny_server):
    reply = tiny_server.call("/tokenize", {"prompt": "aé", "return_token_strs": True})[1]
    assert (reply["count"], reply["max_model_len"]) == (4, 64)
    assert reply["token_strs"] == ["<s>", "a", "bytes:\\xc3", "bytes:\\xa9"]
    assert (
        tiny_server.call("/detokenize", {"tokens": reply["tokens"], "skip_special_tokens": True})[1]["prompt"] == "aé"
    )


@pytest.mark.parametrize(("add", "ids"), [(True, [BOS]), (False, [])])
def test_an_empty_text_can_be_tokenized(tiny_server, add, ids):
    fields = {"prompt": "", "add_special_tokens": add}
    assert tiny_server.call("/tokenize", fields)[1]["tokens"] == ids
    assert tiny_server.grpc.Tokenize(api.TokenizeRequest(**fields)).token_ids == ids


def test_an_answer_of_over_4_mib_reaches_a_grpc_client_with_the_default_limit(scripted_server):
    request = api.GenerateRequest(token_ids=[A] * 4000, n=4, sampling={"prompt_logprobs": 20, "max_tokens": 0})
    deltas = list(scripted_server.grpc.Generate(request, metadata=[("authorization", f"Bearer {KEY}")]))
    assert sum(delta.ByteSize() for delta in deltas) > 4 << 20
    assert sum(len(delta.prompt_logprobs) for delta in deltas) == 4 * 3999


def test_the_openapi_document_has_the_routes_and_judges_bodies_as_the_server_does(tiny_server):
    document = tiny_server.call("/openapi.json")[1]
    assert document["info"]["version"] == tiny_server.call("/version")[1]["version"] == tokenyard.__version__
    assert {CHAT, COMPLETIONS, "/tokenize", "/detokenize", "/version", "/v1/models/{name}"} <= document["paths"].keys()
    for schema in document["components"]["schemas"].values():
        jsonschema.Draft202012Validator.check_schema(schema)
    changes = [
        {},
        {"n": 2},
        {"n": 129},
        {"top_p": 0},
        {"seed": None},
        {"best_of": 1},
        {"best_of": 2},
        {"stop": 1},
        {"a": 1},
    ]
    for path, base in ((CHAT, {"messages": HI}), (COMPLETIONS, {"prompt": "hi"})):
        schema = document["paths"][path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        validator = jsonschema.Draft202012Validator(schema | {"components": document["components"]})
        for body in (base | {"max_tokens": 1} | change for change in changes):
            assert validator.is_valid(body) == (tiny_server.call(path, body)[0] == 200), body
