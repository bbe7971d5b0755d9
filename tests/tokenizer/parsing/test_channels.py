"""gpt-oss's harmony format: what is read from it, and how grammars and thinking budgets keep to it."""

import json

import pytest

from tests.support.parsed_answers import closed, however_cut, language_of, tool
from tokenyard.common.settings.tokenizer import TokenizerSettings
from tokenyard.protocol.tokenizer_pb2 import EncodeRequest, Parsing
from tokenyard.tokenizer.answer_rules import AnswerRules
from tokenyard.tokenizer.parsing.answer_parser import Ending
from tokenyard.worker.guidance.budget import Budget

SCHEMA = closed(n={"enum": [3]})
PROMPT, NEXT = "<|start|>assistant", "<|end|><|start|>assistant"
THINK, FINAL, PREAMBLE = (f"<|channel|>{name}<|message|>" for name in ("analysis", "final", "commentary"))
CALL = '<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"n": 3}'
HARMONY = Parsing(tools=[tool("f")], call_format="openai", reasoning_parser="openai_gptoss")


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "count"),
    [
        (f"{THINK}Hm.{NEXT}{FINAL}Yes.", "Hm.", "Yes.", 0),
        (f"{PROMPT}{FINAL}Yes.<|return|>", "", "Yes.", 0),
        (f"{THINK}Hm.{NEXT}{PREAMBLE}On it.{NEXT}{CALL}<|call|>", "Hm.", "On it.", 1),
        (f"{THINK}One.{NEXT}{THINK}Two.{NEXT}{PREAMBLE}So.{NEXT}{FINAL}Yes.", "One.\nTwo.", "So.\nYes.", 0),
        (' to=functions.f<|channel|>commentary json<|message|>{"n": 3}', "", "", 1),
        ('<|channel|>analysis to=functions.f code<|message|>{"n": 3}', "", "", 1),
        ('<|channel|>commentary to=f<|channel|>commentary<|message|>{"n": 3}', "", "", 1),
        (f"{CALL}{NEXT}{CALL}", "", "", 2),
        ("<|channel|>analysis to=python code<|message|>print(1)", "print(1)", "", 0),
        ("<|channel|>commentary to=functions.f<|message|>I cannot.", "", "I cannot.", 0),
        (f"{FINAL}It ends with <|end|> there.", "", "It ends with <|end|> there.", 0),
        (" to be continued.", "", " to be continued.", 0),
        ("<|channel|>What? No.", "", "<|channel|>What? No.", 0),
        ("<|channel|>final The analysis is done.", "", "The analysis is done.", 0),
        (f"{THINK}Hm.{NEXT} I cannot help with that.", "Hm.", "I cannot help with that.", 0),
    ],
)
def test_each_channel_goes_to_its_field(text, reasoning, content, count):
    joined = however_cut(HARMONY, text)
    assert (joined.reasoning, joined.content, joined.values) == (reasoning, content, [("f", {"n": 3})] * count)
    assert joined.ends_with_calls == bool(count)


def test_an_answer_that_is_cut_shows_no_header_and_keeps_its_words():
    words = language_of("special", "openai", "openai_gptoss")
    tokens = words.encode(f"{THINK}QQ{NEXT}{PREAMBLE}ZZ{NEXT}{CALL}")
    for cut in range(1, len(tokens)):
        text = words.vocabulary.decode(tokens[:cut])
        joined = however_cut(HARMONY, text, Ending.LENGTH, stride=99)
        assert (joined.reasoning, joined.content) == ("Q" * text.count("Q"), "Z" * text.count("Z"))


def test_a_call_is_content_where_the_request_allows_none():
    joined = however_cut(Parsing(reasoning_parser="openai_gptoss"), f"{THINK}Hm.{NEXT}{CALL}")
    assert (joined.reasoning, joined.content, joined.calls) == ("Hm.", '{"n": 3}', [])


@pytest.mark.parametrize("markers", ["text", "special"])
def test_a_grammar_holds_the_final_channel_and_calls_and_leaves_the_analysis_free(markers):
    words, thought = language_of(markers, "openai", "openai_gptoss"), f"{THINK}Any {{ text.{NEXT}"
    answers = [
        FINAL + '{"n": 3}',
        FINAL + "Three.",
        CALL,
        f"{PREAMBLE}So.{NEXT}{CALL}",
        CALL.replace("3", "4"),
        '{"n": 3}',
    ]
    output, strict = {"json_schema": json.dumps(SCHEMA)}, [tool("f", SCHEMA, strict=True)]
    for request, allowed in [
        ({"output": output}, [0]),
        ({"tools": strict, "tool_choice": "required"}, [2]),
        ({"tools": strict}, [0, 1, 2, 3]),
        ({"tools": strict, "output": output}, [0, 2]),
    ]:
        plan = words.plan("openai", "openai_gptoss", PROMPT, **request)
        for start in ("", thought):
            assert [n for n, text in enumerate(answers) if words.accepts(plan, start + text)] == allowed
    continued = words.plan("openai", "openai_gptoss", FINAL + "It is ", output, continue_final_message=True)
    assert [text for text in answers if words.accepts(continued, text)] == ['{"n": 3}']


@pytest.mark.parametrize(("tools", "forced"), [([], NEXT + FINAL), ([tool("f")], NEXT)])
def test_a_spent_thinking_budget_takes_the_model_to_its_next_message(tools, forced):
    words = language_of("special", "openai", "openai_gptoss")
    rules = AnswerRules(
        TokenizerSettings(tool_call_parser="openai", reasoning_parser="openai_gptoss"), words.vocabulary
    )
    request = EncodeRequest(input={"messages": [{"role": "user"}], "chat": {"tools": tools}}, thinking_token_budget=3)
    rule = rules.thinking_budget(request, words.encode(PROMPT), words.encode)
    budget, tokens = Budget(rule, words.token_bytes.tokens), words.encode(THINK + "Hm.")
    is_live = budget.advance(tokens)
    while is_live:
        tokens.append(budget.forced)
        is_live = budget.advance(tokens[-1:])
    assert words.vocabulary.decode(tokens) == f"{THINK}Hm.{forced}"
    assert not Budget(rule, words.token_bytes.tokens).advance(words.encode(THINK + "H<|end|>"))
    assert words.vocabulary.decode(rules.stop_ids) == "<|call|><|return|>"
