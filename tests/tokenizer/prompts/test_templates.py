"""Publishers' chat templates, as the trl package ships them, and Mistral's tokenizers: no text is ever left out."""

import copy
import functools
import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.engines import SILENT
from tests.support.histories import ANY_HISTORY, HISTORIES, ODD_TOOLS, TOOLS, messages_of, words_in
from tests.support.mistral_layout import TOKENIZERS
from tests.support.templates import published_templates
from tokenyard.common.errors import RequestError
from tokenyard.common.settings.tokenizer import TokenizerSettings
from tokenyard.protocol.inference_pb2 import TokenizeRequest
from tokenyard.tokenizer.loading import load_tokenizer
from tokenyard.tokenizer.prompts.encoder import PromptEncoder
from tokenyard.tokenizer.prompts.mistral_encoder import MistralPromptEncoder

OPENAI_TOOLS = [{"type": "function", "function": TOOLS[0] | {"parameters": json.loads(TOOLS[0]["parameters"])}}]


@pytest.fixture(scope="module")
def templates():
    return published_templates()


@pytest.fixture(scope="module")
def plain(tiny):
    return load_tokenizer(str(tiny), SILENT)


@pytest.fixture(scope="module")
def render(plain, templates):
    @functools.cache
    def encoder(name):
        tokenizer = copy.copy(plain)
        tokenizer.chat_template = templates.get(name, name)
        return PromptEncoder(tokenizer, 4, TokenizerSettings(tool_call_parser="hermes"))

    def run(name, messages, **chat):
        messages = messages_of(messages) if isinstance(messages, str) else messages
        return plain.backend_tokenizer.decode(
            encoder(name).encode(TokenizeRequest(messages=messages, chat=chat)), False
        )

    return run


def lost(render, name, history, tools):
    try:
        return words_in([messages_of(history), tools]) - words_in(render(name, history, tools=tools))
    except RequestError as error:
        return str(error)


@pytest.mark.slow
def test_every_template_writes_every_text_of_every_history(render, templates):
    cases = [(history, TOOLS) for history in HISTORIES.values()] + [("s u a u", []), ("u call r", ODD_TOOLS)]
    found = {(name, history): lost(render, name, history, tools) for name in templates for history, tools in cases}
    assert {case: words for case, words in found.items() if words} == {}


@pytest.mark.slow
@settings(max_examples=400)
@given(st.data(), ANY_HISTORY, st.sampled_from([[], TOOLS, ODD_TOOLS]))
def test_any_history_can_be_sent_to_any_template(render, templates, data, history, tools):
    assert not lost(render, data.draw(st.sampled_from(list(templates))), history, tools)


def test_what_a_template_writes_whole_by_itself_is_left_as_transformers_has_it(plain, render, templates):
    compared, differing = 0, []
    for name, template in templates.items():
        for history, tools in [("s u a u", None), ("u", OPENAI_TOOLS), ("s u call r a u call r", OPENAI_TOOLS)]:
            messages = messages_of(history)
            for call in (call for message in messages for call in message.get("tool_calls", ())):
                function = {"name": call.pop("name"), "arguments": json.loads(call.pop("arguments"))}
                call |= {"type": "function", "function": function}
            try:
                theirs = plain.apply_chat_template(
                    messages, tools, chat_template=template, tokenize=False, add_generation_prompt=True
                )
            except Exception:
                continue
            if words_in([messages, tools]) <= words_in(theirs):
                compared += 1
                differing += [(name, history)] * (render(name, history, tools=TOOLS if tools else []) != theirs)
    assert compared > 200 and not differing


@pytest.mark.parametrize(
    ("reasoning", "answer"),
    [
        ("", "Buy milk. Use <think>x</think> tags."),
        ("", "Close it with `</think>` now."),
        ("<think>Hm</think>\n\n", "Write</think>."),
    ],
)
def test_an_answer_that_mentions_the_reasonings_tags_is_written_whole(render, templates, reasoning, answer):
    messages = messages_of("u a u")
    messages[1]["content"] = reasoning + answer
    assert [name for name in templates if answer not in render(name, messages)] == []


@pytest.mark.parametrize("reasoning", ["<think>Musing</think>", "Musing.\n</think>\n\n"])
def test_earlier_reasoning_in_the_content_is_still_the_templates_to_drop(render, reasoning):
    messages = messages_of("u a u")
    messages[1]["content"] = reasoning + "Yes."
    assert "assistant\nYes.<|im_end|>" in render("qwen3", messages)


def test_results_are_written_in_the_order_of_their_calls(render, templates):
    user, asking, first, second = messages_of("u calls r r")
    for name in templates:
        assert render(name, [user, asking, second, first]) == render(name, [user, asking, first, second]), name


def test_parameters_behind_a_reference_reach_the_prompt(render, templates):
    schema = {"$ref": "#/$defs/A", "$defs": {"A": {"type": "object", "properties": {"hidden": {"type": "string"}}}}}
    tools = [TOOLS[0] | {"parameters": json.dumps(schema)}]
    assert [name for name in templates if "hidden" not in render(name, "u", tools=tools)] == []


def test_a_further_round_leaves_the_prompt_before_it_to_the_prefix_cache(render):
    for name in ("phi3", "phi4_mini", "gemma3", "llama3_1", "qwen2_5"):
        earlier = render(name, "s u calls r r s", tools=TOOLS, add_generation_prompt=False)
        assert render(name, "s u calls r r s call r s", tools=TOOLS).startswith(earlier.removesuffix("</s>")), name


def test_phis_get_results_as_the_users_and_tools_where_they_look_for_them(render):
    assert "<|user|>\n<tool_response>\nword2x\n</tool_response><|end|>" in render("phi3", "u call r", tools=TOOLS)
    offered = json.dumps([OPENAI_TOOLS[0]["function"]])
    assert render("phi4_mini", "s u", tools=TOOLS).startswith(f"<|system|>word0x<|tool|>{offered}<|/tool|><|end|>")


@pytest.mark.parametrize("name", ["deepseekv3", "deepseek_r1_distill"])
def test_deepseeks_get_calls_in_their_own_form(render, name):
    assert 'wordlook\n```json\n{"wordcity": "word1xa"}\n```<｜tool▁call▁end｜>' in render(name, "u call r")


def test_llama_gets_one_call_a_turn_each_before_its_own_result(render):
    messages = messages_of("u calls r r")
    text = render("llama3_1", [*messages[:2], messages[3], messages[2]])
    assert sorted(words_in(text) - {"wordlook", "wordcity"}, key=text.index)[1:] == [
        "word1xa",
        "word2x",
        "word1xb",
        "word3x",
    ]


@pytest.mark.parametrize(
    ("arguments", "written"),
    [
        ('{"port', {"unparsed_arguments": '{"port'}),
        ("[1]", {"unparsed_arguments": "[1]"}),
        ('{"a": NaN}', {"unparsed_arguments": '{"a": NaN}'}),
        ('"{\\"a\\": 1}"', {"a": 1}),
        ("null", {}),
        (" ", {}),
    ],
)
def test_arguments_that_are_no_object_still_reach_the_prompt(render, arguments, written):
    messages = [*messages_of("u"), {"role": "assistant", "tool_calls": [{"name": "f", "arguments": arguments}]}]
    assert json.dumps({"name": "f", "arguments": written}) in render("qwen2_5", messages + messages_of("u"))


def test_the_developer_role_is_kept_only_by_a_template_that_knows_it(render):
    assert render("smollm2", "d u") == render("smollm2", "s u")
    knowing = "{% for m in messages %}{{ 'DEV' if m.role == 'developer' else m.role }}:{{ m.content }} {% endfor %}"
    assert render(knowing, "d u") == "DEV:word0x user:word1x "


def test_a_text_that_no_rewriting_gets_into_the_prompt_is_refused_by_its_place(render):
    with pytest.raises(RequestError, match=r"messages\[0]: .* would leave this message, whose role is 'user', out"):
        render("{{ messages[-1].content }}", "u a u")
    critic = [*messages_of("u"), {"role": "critic", "content": "No."}]
    assert "<|im_start|>critic\nNo." in render("smollm2", critic)
    with pytest.raises(RequestError, match=r"messages\[1]: .*'critic'"):
        render("phi3", critic)


def test_reasoning_effort_reaches_the_template_and_switches_thinking(render):
    assert "Reasoning: high" in render("gptoss", "u", reasoning_effort="high")
    closed = "<think>\n\n</think>\n\n"
    assert render("qwen3", "u", reasoning_effort="none").endswith(closed)
    assert not render("qwen3", "u", reasoning_effort="low").endswith(closed)
    assert render("qwen3", "u", reasoning_effort="low", chat_template_kwargs='{"enable_thinking": false}').endswith(
        closed
    )


@pytest.fixture(scope="module", params=["v1", "v2", "v3", "v7"])
def mistral(request, tmp_path_factory):
    folder, name = tmp_path_factory.mktemp("mistral"), f"model.{request.param}"
    shutil.copy(next(each for each in TOKENIZERS.iterdir() if each.name.endswith(name)), folder / f"tokenizer.{name}")
    tokenizer = load_tokenizer(str(folder), SILENT)
    encoder = MistralPromptEncoder(tokenizer, tokenizer.longest_token)
    return lambda _, history, **chat: tokenizer.decode(
        encoder.encode(TokenizeRequest(messages=messages_of(history), chat=chat))
    )


@settings(max_examples=50)
@given(st.sampled_from(list(HISTORIES.values())) | ANY_HISTORY, st.sampled_from([[], TOOLS, ODD_TOOLS]))
def test_any_history_can_be_sent_to_mistrals_tokenizers(mistral, history, tools):
    assert not lost(mistral, "", history, tools)


@pytest.mark.parametrize(
    ("name", "asked", "given"),
    [("qwen3_8", "high", "xhigh"), ("qwen3_8", "minimal", "low"), ("mistral_medium_3_5", "low", "high")],
)
def test_an_effort_that_a_template_refuses_can_be_fitted_to_it(render, name, asked, given):
    with pytest.raises(RequestError, match="effort"):
        render(name, "u", reasoning_effort=asked)
    assert render(name, "u", reasoning_effort=asked, fit_effort=True) == render(name, "u", reasoning_effort=given)


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "qwen3_6", "qwen3_8"])
def test_a_system_message_after_a_result_leaves_the_prompt_before_it_as_it_was(render, name):
    call = {"role": "assistant", "reasoning": "Hmm.", "tool_calls": [{"id": "a", "name": TOOLS[0]["name"]}]}
    turns = [{"role": "user", "content": "Go."}, call, {"role": "tool", "tool_call_id": "a", "content": "Found."}]
    before = render(name, turns, tools=TOOLS).partition("Found.")[0]
    after = render(name, [*turns, {"role": "system", "content": "Hurry."}], tools=TOOLS)
    assert "Hmm." in before and after.startswith(before) and "Hurry." in after
