"""For each syntax of calls: its grammar takes the model's own form, and all that it lets through fits the schema."""

import json
import random

import jsonschema
import pytest

from tests.support.parsed_answers import OTHER_SYNTAXES, closed, language_of, tool
from tokenyard.tokenizer.parsing.formats import FORMATS
from tokenyard.tokenizer.parsing.reasoning import REASONING_PARSERS

STRING, SMALL = {"type": "string", "maxLength": 30}, {"type": "integer", "minimum": -5, "maximum": 300}
TREE = closed(["more"], n=SMALL, more={"type": "array", "items": {"$ref": "#/$defs/Tree"}, "maxItems": 1})
SCHEMAS = {
    "get": closed(
        ["box", "days", "hot", "note"],
        box=closed(["a"], a={"enum": ["12", " é"]}, item={"type": "array", "items": STRING, "maxItems": 2}),
        city=STRING,
        days=SMALL,
        hot={"type": "boolean"},
        note={"anyOf": [STRING, {"type": "null"}]},
    ),
    "get.all": closed(["tree"], code={"type": "string", "pattern": "^[0-9]{2}$"}, either={"enum": ["1", 1, None]})
    | {"$defs": {"Tree": TREE}},
    "ping": closed(),
}
SCHEMAS["get.all"]["properties"]["tree"] = {"$ref": "#/$defs/Tree"}
TOOLS = {name: tool(name, schema, strict=True) for name, schema in SCHEMAS.items()}
OSLO = ("get", {"box": {"a": "12", "item": ["x"]}, "city": "Oslo", "days": 3, "hot": True, "note": None})
CHANNELS = {"openai": "openai_gptoss", "muse_glimmer": "muse_glimmer"}
PARSERS = [*OTHER_SYNTAXES, "minimax_m3", *CHANNELS]


def planner(markers, parser):
    words = language_of(markers, parser, CHANNELS.get(parser))
    return words, lambda **chat: words.plan(parser, CHANNELS.get(parser), "<|start|>assistant", **chat)


@pytest.mark.parametrize("markers", ["text", "special"])
@pytest.mark.parametrize("parser", PARSERS)
def test_whatever_a_forced_call_may_be_it_fits_its_schema(markers, parser):
    (words, plan_for), chance = planner(markers, parser), random.Random(parser)
    tricks = [
        *FORMATS[parser].markers,
        "None",
        "</arg_value>",
        "\n</parameter>",
        "'",
        "<|end|><|start|>assistant",
        "<|eom|><|start|>assistant",
    ]
    for chat in ({"tool_name": "get"}, {"tool_name": "get.all"}, {"tool_choice": "required"}):
        matcher = words.matcher(plan := plan_for(tools=TOOLS.values(), **chat))
        for _ in range(2):
            tokens = words.wander(matcher, chance, tricks)
            joined = words.read(plan.parsing, tokens)
            assert joined.ends_with_calls and joined.content == "", words.vocabulary.decode(tokens)
            for name, arguments in joined.values:
                jsonschema.Draft202012Validator(SCHEMAS[name]).validate(arguments)


@pytest.mark.parametrize("parser", [name for name in FORMATS if name not in ("arguments", "list", "mistral")])
def test_a_grammar_takes_the_models_own_format_and_no_wrong_call(parser):
    write, calls = FORMATS[parser].write, [OSLO, ("ping", {})][: 1 if parser == "openai" else 2]
    for markers in ("text", "special") if parser in PARSERS else ("special",):
        words, plan_for = planner(markers, parser)
        forced = plan_for(tools=[TOOLS["get"], TOOLS["ping"]], tool_choice="required")
        free = plan_for(tools=[TOOLS["get"], tool("ping")])
        for plan in (forced, free):
            assert words.accepts(plan, write(calls))
            assert not words.accepts(plan, write([("get", {"days": 3})]))
        assert words.accepts(free, write([("ping", {"any": "thing", "n": 1})]))
        assert parser in CHANNELS or (words.accepts(free, "Just talk.") and not words.accepts(forced, "Just talk."))
        assert not words.accepts(plan_for(tools=[TOOLS["get"]], tool_name="get"), write([OSLO, OSLO]))


@pytest.mark.parametrize("parser", ["qwen3_coder", "gemma4", "pythonic", "minimax_m3", "muse_glimmer"])
def test_a_schema_that_ties_arguments_together_is_still_forced(parser):
    (words, plan_for), tied = planner("special", parser), {"anyOf": [closed(a=SMALL), closed(b=STRING)]}
    plan = plan_for(tools=[tool("f", tied)], tool_choice="required")
    joined = words.read(plan.parsing, words.wander(words.matcher(plan), random.Random(0)))
    assert joined.ends_with_calls
    jsonschema.validate(joined.values[0][1], tied)


@pytest.mark.parametrize("name", ["gemma4", "glm45", "kimi_k2", "mistral", "minimax_m3"])
@pytest.mark.parametrize("markers", ["text", "special"])
def test_structured_output_follows_each_familys_reasoning(markers, name):
    words, marks = language_of(markers, None, name), REASONING_PARSERS[name]
    output, content = {"json_schema": json.dumps(closed(n=SMALL))}, '{"n": 3}'
    plan, thought = words.plan(reasoning=name, output=output), f"{marks.before}{marks.start}Hm{marks.end}{marks.gap}"
    assert words.accepts(plan, content) and words.accepts(plan, thought + content)
    assert not words.accepts(plan, thought + "Three.")
    assert words.read(plan.parsing, words.encode(thought + content)).content == content
    opened = words.plan(reasoning=name, output=output, prompt_end=marks.start + marks.after)
    assert opened.starts_after == marks.end and words.accepts(opened, marks.gap + content)
