"""Publishers' chat templates against the parsers: which ones `auto` picks, and that they read the templates' calls."""

import functools
import json

import pytest
from transformers import TokenizersBackend

from tests.support.parsed_answers import closed, however_cut, language, tool
from tests.support.templates import published_templates
from tokenyard.common.errors import Diagnosis
from tokenyard.common.settings.tokenizer import TokenizerSettings
from tokenyard.protocol.inference_pb2 import TokenizeRequest
from tokenyard.protocol.tokenizer_pb2 import EncodeRequest, Parsing
from tokenyard.tokenizer.answer_rules import AnswerRules
from tokenyard.tokenizer.parser_choice import choose_parsers
from tokenyard.tokenizer.parsing.answer_parser import Ending
from tokenyard.tokenizer.prompts.encoder import PromptEncoder

# A template, and the tool parser and reasoning parser that are picked for it.
PICKED = {
    "deepseekv3": ("deepseek_v3", "deepseek_r1"),
    "deepseekv3_v5": ("deepseek_v31", "deepseek_v3"),
    "deepseekv4_1_flash": ("deepseek_v41", "deepseek_v41"),
    "gemma4": ("gemma4", "gemma4"),
    "gemma4_v10": ("gemma4", "gemma4"),
    "glm4moe": ("glm45", "glm45"),
    "glm4_7": ("glm47", "glm47"),
    "gptoss": ("openai", "openai_gptoss"),
    "laguna": ("glm45", "glm45"),
    "lfm2_2_5_v3": ("lfm2", "qwen3"),
    "llama3_1": ("llama3_json", None),
    "mistral_medium_3_5": ("mistral", "mistral"),
    "muse_glimmer": ("muse_glimmer", "muse_glimmer"),
    "nemotron_3_nano": ("qwen3_coder", "qwen3"),
    "olmo3_instruct": ("olmo3", None),
    "qwen3": ("hermes", "qwen3"),
    "qwen3_5_think": ("qwen3_coder", "qwen3"),
    "qwen3_coder_v2": ("qwen3_coder", None),
}
# Names that `auto` does not pick, since another parser reads the same text.
NAMED = {"laguna": "poolside_v1", "qwen3_5_think": "qwen3_xml", "glm4moe": "glm47", "glm4_7": "glm45"}
ARGUMENTS = {
    "box": {"w": ["v", 2.5, False]},
    "city": 'It\'s "Å",\n<b>\\',
    "days": 3,
    "hot": True,
    "note": None,
    "zip": "12",
}
KINDS = {"box": "object", "city": "string", "days": "integer", "hot": "boolean", "note": "null", "zip": "string"}
TOOLS = [tool("get", closed(**{key: {"type": kind} for key, kind in KINDS.items()})), tool("ping")]
ASK = {"role": "user", "content": "Go"}
ROUND = [
    {
        "role": "assistant",
        "reasoning": "Musing.",
        "tool_calls": [{"id": "a", "name": "get", "arguments": json.dumps(ARGUMENTS)}],
    },
    {"role": "tool", "content": "Found.", "tool_call_id": "a"},
]
WORDS = language("text")


@functools.cache
def encoder(template):
    tokenizer = TokenizersBackend(tokenizer_object=WORDS.backend, bos_token="</s>", eos_token="</s>")
    tokenizer.chat_template = published_templates().get(template, template)
    return PromptEncoder(tokenizer, 4)


def choose(template, **flags):
    choice = choose_parsers(TokenizerSettings(**flags), encoder(template), WORDS.vocabulary)
    encoder(template).use_parsers(choice.settings)
    return choice


def render(template, messages, **chat):
    request = TokenizeRequest(messages=messages, chat={"tools": TOOLS} | chat)
    return WORDS.vocabulary.decode(encoder(template).encode(request))


@pytest.mark.parametrize("template", PICKED)
def test_auto_picks_the_parser_that_reads_a_templates_call_back_at_any_split(template):
    choice = choose(template, enable_auto_tool_choice=True)
    picked = choice.settings.tool_call_parser, choice.settings.reasoning_parser
    assert picked == PICKED[template] and f"--tool-call-parser {picked[0]}," in choice.notices[0]
    prompt, whole = (render(template, [ASK, *more]).rpartition("Go")[2] for more in ([], ROUND))
    answer = whole.removeprefix(prompt).partition("Found.")[0]
    for name in {picked[0], NAMED.get(template, picked[0])}:
        joined = however_cut(Parsing(tools=TOOLS, call_format=name), answer, Ending.STOP_TOKEN, stride=5)
        assert (joined.values, joined.ends_with_calls) == ([("get", ARGUMENTS)], True)


@pytest.mark.parametrize(
    "template", ["gemma4_v10", "glm4moe", "glm4_7", "gptoss", "mistral_medium_3_5", "qwen3_5_think"]
)
def test_the_reasoning_that_a_template_writes_before_a_call_is_read_back(template):
    settings, switch = choose(template, tool_call_parser="auto").settings, {"reasoning_effort": "high"}
    prompt, whole = (render(template, [ASK, *more], **switch) for more in ([], ROUND))
    request = EncodeRequest(input={"messages": [ASK], "chat": {"tools": TOOLS}})
    parsing = AnswerRules(settings, WORDS.vocabulary).plan(request, WORDS.encode(prompt)).parsing
    joined = however_cut(parsing, whole.removeprefix(prompt).partition("Found.")[0], stride=9)
    assert (joined.reasoning.strip(), joined.values) == ("Musing.", [("get", ARGUMENTS)])


def test_with_no_flag_only_requests_that_need_a_tool_parser_get_one():
    choice = choose("qwen3")
    assert choice.settings == TokenizerSettings() and choice.default_tool_parser == "hermes"
    assert "hermes" in choice.notices[0] and choice.notices[1].endswith("--reasoning-parser qwen3.")
    rules = AnswerRules(choice.settings, WORDS.vocabulary, choice.default_tool_parser)
    plans = [
        rules.plan(EncodeRequest(input={"messages": [ASK], "chat": chat}), []).parsing
        for chat in ({}, {"tools": TOOLS, "tool_choice": "required"}, {"tools": TOOLS})
    ]
    assert plans[0] is None and [(each.call_format, each.reasoning_parser) for each in plans[1:]] == [
        ("list", ""),
        ("hermes", ""),
    ]


def test_a_parser_that_no_flag_asked_for_keeps_no_ordinary_token_from_grammars():
    assert AnswerRules(TokenizerSettings(), language("added").vocabulary, "hermes").marker_ids == {}
    assert "<tool_call>" in AnswerRules(TokenizerSettings(), language("special").vocabulary, "hermes").marker_ids


def test_a_named_parser_is_kept_and_brings_no_other():
    flags = {"tool_call_parser": "hermes", "enable_auto_tool_choice": True}
    choice = choose("qwen3_5_think", **flags)
    assert (choice.settings, choice.default_tool_parser, choice.notices) == (TokenizerSettings(**flags), None, [])
    assert choose("qwen3", reasoning_parser="auto").settings == TokenizerSettings(reasoning_parser="qwen3")


def test_a_template_without_calls_gets_no_parser():
    assert choose("smollm2").notices == []
    choice = choose("smollm2", tool_call_parser="auto")
    assert choice.settings == TokenizerSettings() and all(each.startswith("Using no ") for each in choice.notices)
    with pytest.raises(Diagnosis, match="needs --tool-call-parser"):
        choose("smollm2", enable_auto_tool_choice=True)


@pytest.mark.parametrize("flags", [{}, {"tool_call_parser": "openai"}, {"reasoning_parser": "qwen3"}])
def test_gpt_oss_always_gets_both_its_parsers(flags):
    choice = choose("gptoss", **flags)
    both = TokenizerSettings(tool_call_parser="openai", reasoning_parser="openai_gptoss", enable_auto_tool_choice=True)
    assert choice.settings == both and "--reasoning-parser openai_gptoss" in choice.notices[0]


def test_gpt_oss_gets_the_reasoning_of_calls_that_came_with_text():
    text = render("gptoss", [ASK, ROUND[0] | {"content": "Wait."}, ROUND[1]])
    assert "Wait.<|end|><|start|>assistant<|channel|>analysis<|message|>Musing.<|end|><|start|>assistant to=" in text


def test_gemma_goes_on_in_its_turn_after_a_call_that_came_with_text():
    text = render("gemma4_v10", [ASK, ROUND[0] | {"content": "Wait."}, ROUND[1]])
    assert "<channel|>Wait.<|tool_call>" in text and text.endswith("<tool_response|>")


def test_reasoning_effort_switches_the_variable_that_deepseek_reads():
    choose("deepseekv3_v5", reasoning_parser="deepseek_v3")
    chats = [
        {},
        {"reasoning_effort": "high"},
        {"reasoning_effort": "high", "chat_template_kwargs": '{"thinking": false}'},
    ]
    assert [render("deepseekv3_v5", [ASK], **chat).endswith("<think>") for chat in chats] == [False, True, False]


def test_a_template_that_takes_reasoning_only_as_a_part_gets_it_as_one():
    template = (
        "{{ tools|tojson }}{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for p in m.content %}{{ '[THINK]' ~ p.thinking ~ '[/THINK]' if p.type == 'thinking' else p.text }}"
        "{% endfor %}{% endif %}{% for c in m.tool_calls or [] %}"
        "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments|tojson }}{% endfor %}{% endfor %}"
    )
    settings = choose(template, tool_call_parser="auto").settings
    assert (settings.tool_call_parser, settings.reasoning_parser) == ("mistral", "mistral")
    assert "Go[THINK]Musing.[/THINK][TOOL_CALLS]get" in render(template, [ASK, *ROUND])
