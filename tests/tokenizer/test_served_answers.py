"""Tools, reasoning and structured output through real services and the `openai` client.

The model's weights are random. Bounded schemas make it finish, and `logit_bias` makes it write the markers.
"""

import concurrent.futures
import json
import random
import re

import grpc
import jsonschema
import openai
import pytest

from tests.support.checkpoints import EOS, TEMPLATE
from tests.support.parsed_answers import MARKERS, Joined, closed
from tests.support.servers import Processes
from tests.support.templates import copy_with_template
from tokenyard.protocol.tokenizer_pb2 import EncodeRequest, TokenBytesRequest, TokenFrame
from tokenyard.protocol.tokenizer_pb2_grpc import TokenizerStub

ID = {marker: EOS + 1 + index for index, marker in enumerate(MARKERS)}
# For each tool parser, the reasoning parser that is served with it and the marker that starts a call.
FAMILIES = {
    "hermes": ("qwen3", "<tool_call>"),
    "llama3_json": ("deepseek_r1", "<|python_tag|>"),
    "minimax_m2": ("minimax_m2_append_think", "<minimax:tool_call>"),
    "mistral": ("minimax_m2", "[TOOL_CALLS]"),
}
SCHEMAS = {
    "get": closed(city={"type": "string", "minLength": 4, "maxLength": 6}, box=closed(w={"enum": [3, 4]})),
    "ping": closed(),
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": each}} for name, each in SCHEMAS.items()]
GET = {"type": "function", "function": {"name": "get"}}
ASK = [{"role": "user", "content": "Go"}]


@pytest.fixture(scope="module")
def serve(tiny, tmp_path_factory):
    """Gives the router for a tool parser. They share one worker."""
    folder = tmp_path_factory.mktemp("markers")
    copy_with_template(tiny, folder, "{{ tools | length if tools }}" + TEMPLATE + "{{ ending }}", MARKERS)
    with Processes() as processes:
        worker, fronts = processes.service("worker", folder, "--served-model-name=tiny"), {}

        def start(parser):
            if parser not in fronts:
                flags = [f"--tool-call-parser={parser}", f"--reasoning-parser={FAMILIES[parser][0]}"]
                tokenizer = processes.service("tokenizer", folder, *flags, "--enable-auto-tool-choice")
                fronts[parser] = processes.router(tokenizer.address, worker.address)
                fronts[parser].tokenizer = tokenizer
                fronts[parser].await_health(200)
            return fronts[parser]

        yield start


def ask(front, ending="</think>", seed=0, **request):
    """The answer's content, reasoning, calls and reason, which must be the same when it is streamed."""
    extra = {"chat_template_kwargs": {"ending": ending}} | request.pop("extra_body", {})
    request = {"model": "tiny", "messages": ASK, "seed": seed, "extra_body": extra} | request
    choice = front.openai.chat.completions.create(**request).choices[0]
    calls = [[call.function.name, call.function.arguments] for call in choice.message.tool_calls or ()]
    whole = choice.message.content or "", getattr(choice.message, "reasoning", None) or "", calls, choice.finish_reason
    content, reasoning, calls = "", "", []
    for chunk in front.openai.chat.completions.create(**request, stream=True):
        delta, reason = chunk.choices[0].delta, chunk.choices[0].finish_reason
        content += delta.content or ""
        reasoning += getattr(delta, "reasoning", None) or ""
        for piece in delta.tool_calls or ():
            calls += [[piece.function.name, ""]] * bool(piece.id)
            calls[piece.index][1] += piece.function.arguments or ""
    assert (content, reasoning, calls, reason) == whole
    return whole


def check(calls):
    assert calls
    for name, arguments in calls:
        jsonschema.validate(json.loads(arguments), SCHEMAS[name])


@pytest.mark.slow
@pytest.mark.parametrize("parser", FAMILIES)
def test_forced_calls_fit_their_schemas(serve, parser):
    front, request, ends = serve(parser), {"tools": TOOLS, "tool_choice": "required"}, (EOS, ID["</minimax:tool_call>"])
    content, _, calls, reason = ask(front, logit_bias=dict.fromkeys(ends, 100), **request)
    assert (content, len(calls), reason) == ("", 1, "tool_calls")
    check(calls)
    _, _, calls, reason = ask(front, logit_bias=dict.fromkeys(ends, -100), max_tokens=350, **request)
    assert reason == "length"
    check(calls[:-1])
    content, _, calls, reason = ask(front, tools=TOOLS, tool_choice=GET)
    assert (content, [name for name, _ in calls], reason) == ("", ["get"], "tool_calls")
    check(calls)


@pytest.mark.parametrize("parser", FAMILIES)
def test_the_model_may_choose_to_call_after_its_reasoning(serve, parser):
    strict = [each | {"function": each["function"] | {"strict": True}} for each in TOOLS]
    bias = {ID["</think>"]: 3, ID[FAMILIES[parser][1]]: 3}
    bias |= {token: -100 for token in ID.values() if token not in bias} | {EOS: -100}
    if parser == "llama3_json":
        bias[ID["<|python_tag|>"]] = 6
    request = {"tools": strict, "parallel_tool_calls": False, "logit_bias": bias}
    content, reasoning, calls, reason = ask(serve(parser), "<think>\n", **request)
    assert reason == "tool_calls" and len(calls) == 1
    assert re.match("(?s)<think>.+</think>", content) if parser == "minimax_m2" else reasoning
    check(calls)
    _, _, calls, reason = ask(serve(parser), max_tokens=20, tool_choice="none", **request)
    assert (calls, reason) == ([], "length")


@pytest.mark.parametrize("parser", FAMILIES)
def test_a_call_that_is_cut_keeps_its_text_and_its_reason(serve, parser):
    front, request = serve(parser), {"tools": TOOLS, "tool_choice": GET}
    [[_, arguments]] = ask(front, **request)[2]
    content, _, [[_, begun]], reason = ask(front, stop=['"w"'], **request)
    assert reason == "stop" and arguments.startswith(begun) and re.search(r'"box"\W+$', begun + content)
    content, _, calls, reason = ask(front, max_tokens=3, **request)
    assert (calls, reason) == ([], "length") and content


@pytest.mark.parametrize("parser", FAMILIES)
def test_a_grammar_starts_after_the_reasoning(serve, parser):
    request = {"logit_bias": {ID["</think>"]: 2}, "extra_body": {"structured_outputs": {"regex": "[a-c]{5}"}}}
    content, reasoning, _, reason = ask(serve(parser), "<think>\n", **request)
    if parser == "minimax_m2":
        reasoning, content = re.fullmatch("(?s)<think>(.*)</think>\n\n(.*)", content).groups()
    assert reasoning.strip("abc") and re.fullmatch("[a-c]{5}", content) and reason == "stop"


def random_schema(chance, depth=0):
    low = chance.randint(-50, 50)
    leaves = [
        {"type": "boolean"},
        {"type": "null"},
        {"type": "integer", "minimum": low, "exclusiveMaximum": low + chance.randint(1, 500)},
        {"type": "integer", "minimum": 0, "maximum": 99, "multipleOf": chance.randint(2, 9)},
        {"type": "string", "minLength": 1, "maxLength": chance.randint(1, 6)},
        {"type": "string", "pattern": r"^[A-Z]{2}-\d{1,3}$"},
        {"type": "string", "format": chance.choice(["date", "ipv4", "uuid"])},
        {"enum": ['a"b', "é🦩", 1.5, None, [1]]},
        {"$ref": "#/$defs/Point"},
    ]
    if depth == 2 or (depth and chance.random() < 0.5):
        return chance.choice(leaves)
    inner = [random_schema(chance, depth + 1) for _ in range(chance.randint(1, 3))]
    return chance.choice(
        [
            closed(["k1"], **{f"k{n}": each for n, each in enumerate(inner)}),
            {"type": "array", "items": inner[0], "minItems": 1, "maxItems": 3},
            {"type": "array", "prefixItems": inner, "items": False, "minItems": len(inner)},
            {"anyOf": inner},
        ]
    )


@pytest.mark.slow
def test_200_answers_under_varied_schemas_all_validate(serve):
    front, chance = serve("hermes"), random.Random(0)
    point = {"$defs": {"Point": closed(x={"type": "integer", "minimum": 0, "maximum": 9}, up={"type": "boolean"})}}
    schemas = [random_schema(chance) | point for _ in range(200)]

    def answer(seed):
        wanted = {"type": "json_schema", "json_schema": {"name": "any", "schema": schemas[seed]}}
        body = {
            "messages": ASK,
            "seed": seed,
            "response_format": wanted,
            "chat_template_kwargs": {"ending": "</think>"},
        }
        status, reply = front.call("/v1/chat/completions", body)
        assert status == 200 and reply["choices"][0]["finish_reason"] == "stop", (reply, schemas[seed])
        return reply["choices"][0]["message"]["content"]

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        texts = list(pool.map(answer, range(200)))
    for text, schema in zip(texts, schemas, strict=True):
        jsonschema.Draft202012Validator(schema, format_checker=jsonschema.FormatChecker()).validate(json.loads(text))
    assert len(set(texts)) > 150


def test_a_bad_schema_gets_a_400_before_any_stream(serve):
    wanted = {"type": "json_schema", "json_schema": {"name": "any", "schema": {"$ref": "#/$defs/Gone"}}}
    with pytest.raises(openai.BadRequestError, match="Gone"):
        serve("hermes").openai.chat.completions.create(model="tiny", messages=ASK, response_format=wanted, stream=True)
    assert ask(serve("hermes"), extra_body={"structured_outputs": {"choice": ["ok"]}})[0] == "ok"


def test_another_stream_goes_on_from_replayed_tokens_with_the_same_calls(serve):
    text = '<think>Hm</think>\n\nSo\n<tool_call>{"name": "f", "arguments": {"a": "é"}}</tool_call>' * 2
    with grpc.insecure_channel(serve("hermes").tokenizer.address) as channel:
        stub = TokenizerStub(channel)
        parsing = stub.Encode(EncodeRequest(input={"messages": ASK, "chat": {"tools": [{"name": "f"}]}})).parsing
        tokens = stub.Encode(EncodeRequest(input={"prompt": text, "add_special_tokens": False})).token_ids
        token_bytes = stub.GetSpellings(TokenBytesRequest())
        assert b"".join(token_bytes.tokens[token] for token in tokens).decode() == text

        def read(cut):
            joined = Joined()
            for start, end in ((0, cut), (cut, len(tokens))):
                opened = {"id": 1, "parsing": parsing, "call_id_seed": 5, "replayed_ids": tokens[:start]}
                frame = {
                    "ids": [1],
                    "counts": [end - start],
                    "token_ids": tokens[start:end],
                    "ended": [1] * bool(start),
                }
                _, reply = stub.Stream(iter([TokenFrame(opened=[opened | {"skip_special_tokens": True}], **frame)]))
                joined.add(reply.texts[0], reply.parsed.get(1))
            return joined

        first = read(1)
        assert (first.reasoning, first.values, first.ends_with_calls) == ("Hm", [("f", {"a": "é"})] * 2, True)
        assert all(read(cut) == first for cut in range(2, len(tokens), 5))


def test_truncation_keeps_the_end_of_a_prompt_that_would_not_fit(tiny_tokenizer):
    with grpc.insecure_channel(tiny_tokenizer) as channel:
        encode, asked = TokenizerStub(channel).Encode, {"prompt": "0123456789" * 20}
        cut = encode(EncodeRequest(input=asked, max_tokens=16, is_context=True, truncate_to=7))
        assert cut.token_ids == encode(EncodeRequest(input=asked)).token_ids[-7:]


def test_auto_tool_choice_without_a_parser_is_diagnosed(tiny, processes):
    assert "needs --tool-call-parser" in processes.diagnosis("tokenizer", tiny, "--enable-auto-tool-choice")
