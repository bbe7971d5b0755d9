"""Tools, calls and options on their way into a prompt, against transformers and mistral-common."""

import copy
import json
import shutil

import pytest
from mistral_common.protocol.instruct.request import ChatCompletionRequest

from tests.support.engines import SILENT
from tests.support.mistral_layout import TOKENIZERS
from tests.support.parsed_answers import closed, parse
from tokenyard.common.errors import RequestError
from tokenyard.common.settings.tokenizer import TokenizerSettings
from tokenyard.protocol.inference_pb2 import TokenizeRequest
from tokenyard.protocol.tokenizer_pb2 import EncodeRequest, OpenAnswer
from tokenyard.tokenizer.answer_rules import AnswerRules
from tokenyard.tokenizer.detokenizing.answer_text import AnswerText
from tokenyard.tokenizer.loading import load_tokenizer
from tokenyard.tokenizer.loading.vocabulary import Vocabulary
from tokenyard.tokenizer.parsing.answer_parser import AnswerParser
from tokenyard.tokenizer.prompts.encoder import PromptEncoder
from tokenyard.tokenizer.prompts.mistral_encoder import MistralPromptEncoder

TEMPLATE = (
    "{% for t in tools or [] %}{{ t | tojson }}{{ t.function.description }};{% endfor %}"
    "{% for m in messages %}<{{ m.role }} {{ m.tool_call_id }}>{{ m.reasoning_content }}|{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.id }}:{{ c.function.name }}"
    "{% for k, v in c.function.arguments.items() %} {{ k }}={{ v | tojson }}{% endfor %}{% endfor %}</>{% endfor %}"
    "{% if add_generation_prompt %}<assistant {{ mood }}{{ pace }}>{% endif %}"
)
SCHEMA, ARGUMENTS = closed(city={"type": "string"}), {"city": "Tromsø"}
TOOLS = [{"name": "get", "description": "Weather", "parameters": json.dumps(SCHEMA)}, {"name": "ping"}]
OPENAI_TOOLS = [
    {"type": "function", "function": {"name": "get", "description": "Weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "ping", "parameters": {"type": "object", "properties": {}}}},
]
ASK = {"role": "user", "content": "Cold?"}


def conversation(call_id="call_1", **call):
    call = {"id": call_id, "name": "get", "arguments": json.dumps(ARGUMENTS)} | call
    answer = {"role": "tool", "tool_call_id": call_id, "content": "-3"}
    return [ASK, {"role": "assistant", "reasoning": "Hm", "tool_calls": [call]}, answer]


def as_openai(call_id, arguments):
    call = {"id": call_id, "type": "function", "function": {"name": "get", "arguments": arguments}}
    return [ASK, {"role": "assistant", "content": "", "tool_calls": [call]}, conversation(call_id)[2]]


@pytest.fixture(scope="module")
def plain(tiny):
    return load_tokenizer(str(tiny), SILENT)


@pytest.fixture
def render(plain):
    def run(messages, template=TEMPLATE, settings=None, **chat):
        tokenizer = copy.copy(plain)
        tokenizer.chat_template = template
        encoder = PromptEncoder(tokenizer, 4, TokenizerSettings(**settings or {}))
        return plain.decode(encoder.encode(TokenizeRequest(messages=messages, chat=chat)))

    return run


@pytest.fixture(scope="module")
def mistral(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral")
    shutil.copy(TOKENIZERS / "mistral_instruct_tokenizer_241114.model.v7", folder / "tokenizer.model.v7")
    return load_tokenizer(str(folder), SILENT)


def test_tools_and_calls_reach_a_template_as_transformers_takes_them(plain, render):
    turns = as_openai("call_1", ARGUMENTS)
    turns[1]["reasoning_content"] = "Hm"
    expected = plain.apply_chat_template(
        turns, OPENAI_TOOLS, chat_template=TEMPLATE, tokenize=False, add_generation_prompt=True
    )
    assert 'get city="Tromsø"' in expected and "None" not in expected
    assert render(conversation(), tools=TOOLS) == render(conversation(), tools=TOOLS, tool_choice="none") == expected
    named = {"default": "no {{ messages[0].content }}", "tool_use": TEMPLATE}
    assert render(conversation(), named, tools=TOOLS) == expected and render([ASK], named) == "no Cold?"


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
def test_text_parts_are_the_joined_text(render, role):
    parts = [{"text": "a"}, {"text": "b"}]
    assert render([{"role": role, "parts": parts}]) == render([{"role": role, "content": "a\nb"}])


def test_the_last_turn_may_be_closed_or_continued(render):
    chat = [ASK, {"role": "assistant", "content": "It is"}]
    assert render(chat, add_generation_prompt=False).endswith("|It is</>")
    assert render(chat, continue_final_message=True).endswith("|It is")


def test_a_requests_variables_lie_over_the_servers(render):
    settings = {"default_chat_template_kwargs": '{"mood": "calm", "pace": 1}'}
    assert render([ASK], settings=settings, chat_template_kwargs='{"pace": 2, "mood": null}').endswith("calm2>")
    assert render([ASK], chat_template_kwargs='{"mood": null}').endswith("<assistant >")


@pytest.mark.parametrize(
    ("messages", "chat", "said"),
    [
        ([ASK], {"chat_template_kwargs": '{"chat_template": "{{ 1 }}"}'}, "chat_template_kwargs: 'chat_template'"),
        ([ASK], {"chat_template_kwargs": "[]"}, "chat_template_kwargs: it must be a JSON object"),
        ([ASK], {"chat_template_kwargs": '{"mood": "\\udc00"}'}, "chat_template_kwargs: it is not valid JSON"),
        ([ASK], {"tools": [{"name": 'a"b'}]}, "tools[0].name: "),
        ([ASK], {"tools": [{"name": "a", "parameters": "{"}]}, "tools[0].parameters: it is not valid JSON"),
        ([ASK | {"role": "<b>"}], {}, "messages[0].role: it must be a word"),
        ([ASK | {"tool_calls": [{"name": "get"}]}], {}, "messages[0].tool_calls: only"),
        ([ASK | {"parts": [{"text": "a"}]}], {}, "messages[0].content: "),
    ],
)
def test_a_refusal_names_its_field(render, messages, chat, said):
    with pytest.raises(RequestError) as caught:
        render(messages, **chat)
    assert str(caught.value).startswith(said)


def test_a_template_that_ignores_tools_gets_them_as_text(plain, render):
    template, hermes = "You have no tools. " + plain.chat_template, {"tool_call_parser": "hermes"}
    text = render(conversation(), template, hermes, tools=TOOLS)
    assert all(json.dumps(each["function"]) in text for each in OPENAI_TOOLS)
    assert 'assistant:<tool_call>\n{"name": "get", "arguments": {"city": "Tromsø"}}\n</tool_call>;tool:-3;' in text
    assert '"get"' not in render([ASK], template, tools=TOOLS, tool_name="ping")
    assert render([ASK], template, hermes, tools=TOOLS, tool_choice="none") == render([ASK], template)


def test_a_template_that_insists_on_mistrals_ids_gets_them(render):
    check = "{% for m in messages if m.role == 'tool' and m.tool_call_id|length != 9 %}{{ raise_exception('bad id') }}"
    template = check + "{% endfor %}" + TEMPLATE
    assert render(conversation("abcDEF123"), template) == render(conversation("abcDEF123"))
    answered = render(conversation(), template).partition("<tool ")[2][:9]
    assert render(conversation(), template) == render(conversation(answered))


def test_mistral_common_gets_tools_calls_and_ids_that_it_accepts(mistral):
    def encode(messages, **chat):
        return MistralPromptEncoder(mistral, mistral.longest_token).encode(
            TokenizeRequest(messages=messages, chat=chat)
        )

    theirs = ChatCompletionRequest(messages=as_openai("abcDEF123", json.dumps(ARGUMENTS)), tools=OPENAI_TOOLS)
    assert encode(conversation("abcDEF123"), tools=TOOLS) == mistral.chat.encode_chat_completion(theirs).tokens
    text = mistral.decode(encode(conversation("call_from_elsewhere"), tools=TOOLS))
    assert text.count(text.partition('"id": "')[2][:9]) == 2
    begun = [ASK, {"role": "assistant", "content": "It is"}]
    assert mistral.decode(encode(begun, continue_final_message=True)).endswith("[/INST] It is")
    assert encode([ASK], chat_template_kwargs='{"mood": 1}', reasoning_effort="low") == encode([ASK])


def test_calls_as_mistral_common_writes_them_are_read_back(mistral):
    theirs = ChatCompletionRequest(messages=as_openai("abcDEF123", json.dumps(ARGUMENTS)))
    ids = mistral.chat.encode_chat_completion(theirs).tokens
    answer = ids[ids.index(mistral.find("[TOOL_CALLS]")) : ids.index(mistral.eos_token_id)]
    request = EncodeRequest(input={"messages": [ASK], "chat": {"tools": TOOLS, "tool_choice": "required"}})
    plan = AnswerRules(TokenizerSettings(tool_call_parser="mistral"), mistral).plan(request, ids)
    text, _ = AnswerText(mistral, OpenAnswer(skip_special_tokens=True), AnswerParser(plan.parsing, 0)).push(
        answer, True
    )
    assert parse(plan.parsing, [text]).values == [("get", ARGUMENTS)]


def test_a_bad_word_is_banned_with_and_without_a_space(plain, mistral):
    for encoder, vocabulary in [
        (PromptEncoder(plain, 4), Vocabulary(plain.backend_tokenizer)),
        (MistralPromptEncoder(mistral, 4), mistral),
    ]:
        runs = encoder.encode_bad_words(["the", " pine cone", "the"])
        written = sorted(b"".join(map(vocabulary.token_bytes, run)) for run in runs)
        assert written == [b" pine cone", b" the", b"pine cone", b"the"]


@pytest.mark.parametrize(("least", "expected"), [(0, ("a", 3)), (2, ("a", 3)), (3, ("a,,b", 6)), (6, ("a,,b,,c", 0))])
def test_no_stop_string_counts_within_min_tokens(plain, least, expected):
    vocabulary, tokens = Vocabulary(plain.backend_tokenizer), plain.encode("a,,b,,c", add_special_tokens=False)
    assert AnswerText(vocabulary, OpenAnswer(stop=[",,"], min_tokens=least)).push(tokens, last=True) == expected
    moved = AnswerText(vocabulary, OpenAnswer(stop=[",,"], min_tokens=least, replayed_ids=tokens[:2]))
    assert moved.push(tokens[2:], last=True) == (expected[0][1:], max(expected[1] - 2, 0))
