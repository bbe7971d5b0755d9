"""Grammars against llguidance's matcher, and what they let through against jsonschema."""

import concurrent.futures
import json
import random
import re

import jsonschema
import psutil
import pytest

from tests.support.parsed_answers import EOS, closed, language, tool
from tests.support.servers import wait_for
from tokenyard.common.errors import RequestError
from tokenyard.tokenizer.grammars.checker import GrammarChecker
from tokenyard.tokenizer.parsing.formats import FORMATS

PARSERS = ("hermes", "llama3_json", "minimax_m2", "mistral")
STRING, NULL, SMALL = {"type": "string"}, {"type": "null"}, {"type": "integer", "minimum": -5, "maximum": 300}
TREE = closed(["more"], n=SMALL, more={"type": "array", "items": {"$ref": "#/$defs/Tree"}, "maxItems": 1})
SCHEMAS = {
    "get": closed(["days"], city=STRING, days=SMALL),
    "get.all": closed(
        ["note", "short"],
        unit={"$ref": "#/$defs/Unit"},
        note={"anyOf": [STRING, NULL], "default": None},
        short={"type": ["string", "null"], "minLength": 2, "maxLength": 3},
        code={"type": "string", "pattern": "^[0-9]{2}$"},
        either={"type": ["string", "integer"]},
        mixed={"enum": ["1", 1, None]},
        tree={"$ref": "#/$defs/Tree"},
        words={"type": "array", "items": STRING, "maxItems": 2},
    )
    | {"$defs": {"Unit": {"enum": ["12", "null", " é"]}, "Tree": TREE}},
    "ping": None,
}
TOOLS = [tool(name, schema) for name, schema in SCHEMAS.items()]
STRICT = [each | {"strict": True} for each in TOOLS]
OSLO = ("get", {"city": "Oslo", "days": 3})
TIED = {"anyOf": [closed(a=SMALL), closed(b=STRING)]}


def check_calls(joined):
    for name, arguments in joined.values:
        jsonschema.validate(arguments, SCHEMAS[name] or closed())


def answers(words, plan, count):
    matcher, chance = words.matcher(plan), random.Random(1)
    return [words.read(plan.parsing, words.wander(matcher, chance)) for _ in range(count)]


@pytest.mark.parametrize("markers", ["text", "special"])
@pytest.mark.parametrize("parser", [None, *PARSERS])
@pytest.mark.parametrize(
    ("chat", "names", "most"),
    [
        ({"tool_choice": "required"}, set(SCHEMAS), None),
        ({"tool_choice": "required", "parallel_tool_calls": False}, set(SCHEMAS), 1),
        ({"tool_name": "get.all"}, {"get.all"}, 1),
    ],
)
def test_whatever_a_forced_call_may_be_it_parses_and_fits_its_schema(markers, parser, chat, names, most):
    words = language(markers)
    plan = words.plan(parser, tools=TOOLS, **chat)
    assert plan.parsing.call_format == (parser or ("list" if len(names) > 1 else "arguments"))
    written = answers(words, plan, 9 if len(names) > 1 else 4)
    for joined in written:
        assert joined.ends_with_calls and joined.content == ""
        check_calls(joined)
    assert {name for joined in written for name, _ in joined.values} == names
    assert (max(len(joined.calls) for joined in written) == 1) == (most == 1)


@pytest.mark.parametrize("markers", ["text", "added"])
@pytest.mark.parametrize("parser", PARSERS)
def test_a_forced_call_is_in_the_models_own_format(markers, parser):
    words, form = language(markers), FORMATS[parser]
    write = form.write
    if (parser, markers) == ("mistral", "added"):
        write = lambda calls: "".join(f"[TOOL_CALLS]{name}[ARGS]{json.dumps(value)}" for name, value in calls)  # noqa: E731
    plan = words.plan(parser, tools=TOOLS, tool_choice="required")
    assert words.accepts(plan, write([OSLO, ("ping", {})]))
    for wrong in [("get", {"days": 3}), ("get", {"city": "Oslo", "days": 301}), ("put", {}), ("ping", {"a": 1})]:
        assert not words.accepts(plan, write([wrong]))
    assert not words.accepts(plan, "No.")
    assert not words.accepts(words.plan(parser, tools=TOOLS, tool_name="get"), write([OSLO, OSLO]))


@pytest.mark.parametrize("markers", ["text", "special"])
@pytest.mark.parametrize("parser", PARSERS)
def test_with_auto_only_strict_tools_are_held_to_their_schemas(markers, parser):
    words, write = language("text"), FORMATS[parser].write
    assert words.plan(parser, tools=TOOLS).grammar is None
    plan = words.plan(parser, tools=[STRICT[0], TOOLS[2]])
    assert all(words.accepts(plan, text) for text in ("Just {talk}.\n", write([OSLO, ("ping", {"any": "thing"})])))
    assert not words.accepts(plan, write([("get", {"days": 3})]))
    assert words.accepts(plan, "So: " + write([OSLO])) or parser == "llama3_json"
    words = language(markers)
    plan, chance = words.plan(parser, tools=STRICT), random.Random(2)
    matcher, start = words.matcher(plan), words.encode("So: " + FORMATS[parser].opener * (parser != "llama3_json"))
    start = words.encode("<|python_tag|>") if parser == "llama3_json" else start
    assert matcher.consume_tokens(start)
    for _ in range(4):
        joined = words.read(plan.parsing, start + words.wander(matcher, chance))
        assert joined.ends_with_calls
        check_calls(joined)


@pytest.mark.parametrize("parser", PARSERS)
def test_with_tools_and_a_format_an_answer_is_calls_or_fits_the_format(parser):
    words, output = language("text"), {"json_schema": json.dumps(closed(n=SMALL))}
    plan = words.plan(parser, tools=STRICT, output=output)
    assert words.accepts(plan, '{"n": 3}') and words.accepts(plan, FORMATS[parser].write([OSLO]))
    assert not words.accepts(plan, "Three.")
    alike = words.plan(parser, tools=STRICT, output={"json_object": True})
    assert all(words.accepts(alike, text) for text in ('{"name": "get", "n": 1}', '{"name":"Ada"}', '{\n "name": 1}'))
    assert words.accepts(alike, FORMATS[parser].write([OSLO]))
    assert words.read(plan.parsing, words.encode('{"n": 3}')).content == '{"n": 3}'


def test_a_schema_that_minimax_cannot_hold_is_forced_as_json():
    words = language("text")
    for joined in answers(words, words.plan("minimax_m2", tools=[tool("f", TIED)], tool_choice="required"), 5):
        assert joined.ends_with_calls
        jsonschema.validate(joined.values[0][1], TIED)
    with pytest.raises(RequestError, match=r"tools\[0\].parameters: minimax_m2 writes arguments one by one"):
        words.plan("minimax_m2", tools=[tool("f", TIED, strict=True)])


@pytest.mark.parametrize(
    ("output", "good", "bad"),
    [
        ({"json_object": True}, ['{"a": [1, {}]}', '{\n  "a": 1\n}'], ["[]", "{" + " " * 9 + "}", "{\n\n}", "{} "]),
        (
            {"json_schema": json.dumps({"$ref": "#/$defs/Tree", "$defs": {"Tree": TREE}})},
            ['{"n":1,"more":[{"n":2}]}'],
            ['{"n":1,"more":[{}]}'],
        ),
        ({"json_schema": "{}"}, ["3", '"a"'], ["a"]),
        ({"regex": r"^\d+/[a-c]\n?$"}, ["12/a", "1/b\n"], ["12/", "x1/a", "٣/a"]),
        ({"regex": "a*"}, ["", "aa"], ["b"]),
        ({"choice": {"texts": ["yes", "yes sir", 'a"\\\n\0🦩', ""]}}, ["yes", "yes sir", 'a"\\\n\0🦩', ""], ["yes s"]),
        ({"grammar": 'start: "(" start ")" | N\nN: /[0-9]+/'}, ["((12))"], ["(1"]),
        ({"grammar": 'root ::= item ("," item)*\nitem ::= [a-z]+'}, ["a,bc"], ["a,"]),
        ({"grammar": "\n  ?start: word\n  ?word: /[a-z]+/\n  "}, ["ab"], ["1"]),
        ({"grammar": 'start: "a" "b"\n%ignore " "'}, ["a b"], ["b"]),
    ],
)
def test_structured_output_takes_what_fits_and_nothing_else(output, good, bad):
    words = language("special")
    for before, plan in [
        ("", words.plan(output=output)),
        ("\n\n", words.plan(reasoning="deepseek_r1", output=output)),
        ("<think>Hm</think>\n\n", words.plan(reasoning="qwen3", output=output)),
    ]:
        assert [text for text in good + bad if words.accepts(plan, before + text)] == good


@pytest.mark.parametrize("markers", ["text", "added"])
def test_a_grammar_starts_after_the_reasoning_if_there_is_any(markers):
    words, output = language(markers), {"regex": r"\n?[0-9]"}
    assert words.plan(reasoning="qwen3", prompt_end="<think>\n", output=output).starts_after == "</think>"
    over = words.plan(reasoning="qwen3", prompt_end="</think>\n\n", output=output)
    assert not over.starts_after and words.accepts(over, "1") and not words.accepts(over, "<think></think>\n\n1")
    open_choice = words.plan(reasoning="qwen3", output=output)
    assert not open_choice.starts_after and not words.accepts(open_choice, "<think>1")
    written = answers(words, open_choice, 200)
    assert all(re.fullmatch(output["regex"], joined.content) for joined in written)
    assert {bool(joined.reasoning) for joined in written} == {False, True}


def chain(length):
    return "start: r0\n" + "".join(f'r{n}: r{n + 1} "a"\n' for n in range(length)) + f'r{length}: "a"'


@pytest.mark.parametrize(
    ("output", "said"),
    [
        ({"json_schema": '{"$ref": "#/$defs/Gone"}'}, "/$defs/Gone"),
        ({"json_schema": '{"uniqueItems": true, "x-guidance": {"lenient": true}}', "strict": True}, "uniqueItems"),
        ({"json_schema": '{"properties": {"a": {"not": {"const": 1}}}}', "strict": True}, '"not"'),
        ({"json_schema": '{"type": "string", "format": "iri"}', "strict": True}, "iri"),
        ({"json_schema": '{"type": "integer", "minimum": 2, "maximum": 1}'}, "minimum"),
        ({"json_schema": '{"$ref": "#"}'}, "no text fits"),
        ({"json_schema": '{"const": NaN}'}, "not valid JSON"),
        ({"json_schema": '{"const": "\\ud800"}'}, "not valid JSON"),
        ({"json_schema": "[" * 5000}, "nested too deeply"),
        ({"json_schema": '{"items": ' * 100 + "{}" + "}" * 100}, "the limit is 100 levels"),
        ({"json_schema": "[]"}, "must be a JSON object"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": "(a"}, "unclosed group"),
        ({"choice": {}}, "at least one"),
        ({"grammar": "start: a\na[lazy, temperature=0]: /a/"}, "the option temperature"),
        ({"grammar": "start: gone"}, "gone"),
        ({"grammar": "root ::= gone"}, "GBNF: Rule 'gone' not found"),
        ({"grammar": 'root ::= start\nstart ::= "a"'}, "GBNF: Rule 'start' already exists"),
        ({"grammar": chain(20_000)}, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_enforced_is_refused_by_name_and_the_next_works(output, said):
    words = language("text")
    with pytest.raises(RequestError) as caught:
        words.matcher(words.plan(output=output))
    assert caught.value.field == "structured_output" and said in caught.value.reason
    assert "x-guidance" not in caught.value.reason
    assert words.accepts(words.plan(output={"choice": {"texts": [said]}}), said)


def test_a_grammar_holds_no_nul_which_a_worker_cannot_take():
    words = language("text")
    for output in ({"regex": "a\0"}, {"json_schema": '{"const": "\\u0000"}'}, {"grammar": "start: /a\0/"}):
        assert "\0" not in words.checker.check(words.plan(output=output).grammar)


@pytest.mark.parametrize("parser", [None, *PARSERS])
@pytest.mark.parametrize("schema", [closed(a={"$ref": "#/$defs/Gone"}), {"type": "array"}])
def test_a_refusal_names_the_tool_whose_schema_is_at_fault(parser, schema):
    words = language("text")
    with pytest.raises(RequestError, match=r"^tools\[1\].parameters: "):
        words.matcher(words.plan(parser, tools=[TOOLS[1], tool("f", schema, True), TOOLS[0]], tool_choice="required"))


def test_auto_needs_the_flags_and_none_looks_for_no_calls():
    words = language("text")
    with pytest.raises(RequestError, match=r"tool_choice: .*--enable-auto-tool-choice and --tool-call-parser"):
        words.plan(tools=TOOLS)
    for plan in (words.plan("hermes", tools=STRICT, tool_choice="none"), words.plan("hermes", tools=[])):
        assert plan.parsing is plan.grammar is None


def test_a_costly_grammar_holds_up_no_other_and_is_ended_at_the_limit():
    words, before = language("text"), set(psutil.Process().children())
    checker = GrammarChecker(lambda: words.token_bytes, EOS, seconds=0.5)
    costly = words.plan(
        output={"grammar": "root ::= r0\n" + "".join(f"r{n} ::= r{n + 1}\n" for n in range(9000)) + 'r9000 ::= "a"'}
    )
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        verdict = pool.submit(checker.check, costly.grammar)
        child = wait_for(lambda: set(psutil.Process().children()) - before, "the checker").pop()
        child.suspend()
        try:
            assert checker.check(words.plan(output={"regex": "a"}).grammar) and not verdict.done()
        finally:
            child.resume()
        with pytest.raises(RequestError, match=r"more than 0\.5 s"):
            verdict.result()
    for child in set(psutil.Process().children()) - before:
        child.kill()
        child.wait()
    assert checker.check(words.plan(output={"regex": "a"}).grammar)
    with pytest.raises(RequestError, match=r"more than 0\.5 s"):
        checker.check(costly.grammar)
    assert set(psutil.Process().children()) <= before, "both verdicts should have come from the cache"
