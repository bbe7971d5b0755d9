"""A custom tool's Lark grammar, inside the grammar of a call in each format."""

import json
import random
import re

import pytest

from tests.support.parsed_answers import OTHER_SYNTAXES, closed, language, language_of, tool
from tokenyard.common.errors import RequestError
from tokenyard.tokenizer.parsing.formats import FORMATS

# It has the shape of a coding agent's patches: lines of any text, which only a newline ends.
EDITS = r"""
start: "=== Edit " /.+/ LF line+ "=== Done" LF?  // A comment.
line: ("+" | "-") /(.*)/ LF -> change
    | "@" LF
%import common.LF
"""
EDITS_REGEX = r"=== Edit .+\n([+-].*\n|@\n)+=== Done\n?"
EDIT = '=== Edit a "b".py\n+\tprint("\\n<é>", \'\x01\')\n-\n@\n+\\\n=== Done'
SUMS = r"""
?start: sum
sum: sum "+" term | term
term: NUMBER | TEXT | "(" sum ")" | "pi"i
%import common (NUMBER, WS)
%import common.ESCAPED_STRING -> TEXT
%ignore WS
"""


def plan_of(words, grammar, parser="hermes", choice="required"):
    custom = tool("edit", closed(input={"type": "string"}), strict=True) | {"input_grammar": grammar}
    return words.plan(parser, tools=[tool("other"), custom], tool_choice=choice, parallel_tool_calls=False)


def takes(grammar, text, parser="hermes"):
    words = language_of("added", parser)
    return words.accepts(plan_of(words, grammar, parser), FORMATS[parser].write([("edit", {"input": text})]))


@pytest.mark.parametrize("parser", ["hermes", "qwen3_coder", "minimax_m2"])
@pytest.mark.parametrize(
    ("grammar", "fitting", "others"),
    [
        (EDITS, [EDIT, EDIT + "\n"], [EDIT[:-1], EDIT.replace("+\t", "\t"), EDIT.replace("\n@", "\n\n@"), ""]),
        (SUMS, ['((1.5e3 +\n"a\\"") + (PI))', " 1\t"], ["(1", "1 2", "1 .5", '"\n"']),
        (r"start: /(.|\n)*/", ["", 'a\n<b>"\n'], []),
        (
            r'start: /[^\n]{2,3}/ "\n" /\p{Lu}\x41(?i:b)\/?$/',
            ['a"\nÉAB', '"\\<\nAAb/'],
            ["a\nAAb", "abcd\nAAb", "ab\naAb"],
        ),
        (
            'start: WORD ~ 1..2 ["!"] "\\x21"{2,}\nWORD: "a".."c" TAIL\nTAIL: "\\t"+',
            ["a\t\tc\t!!"],
            ["d\t!!", "a\t!", "a!!"],
        ),
    ],
    ids=["edits", "sums", "any text", "regexes", "terminals"],
)
def test_a_call_fits_exactly_when_its_input_follows_the_grammar(parser, grammar, fitting, others):
    assert [text for text in fitting + others if takes(grammar, text, parser)] == fitting


@pytest.mark.parametrize("markers", ["text", "added"])
@pytest.mark.parametrize(
    "parser", [None, "hermes", "llama3_json", "minimax_m2", "minimax_m3", "mistral", *OTHER_SYNTAXES]
)
def test_whatever_a_model_writes_in_any_format_is_read_as_an_input_that_follows_it(parser, markers):
    words, chance = language_of(markers, parser), random.Random(1)
    custom = tool("edit", closed(input={"type": "string"}), strict=True) | {"input_grammar": EDITS}
    plan = words.plan(parser, tools=[custom], tool_name="edit")
    for _ in range(2):
        tokens = words.wander(words.matcher(plan), chance, ["\n", "\\n", "\\n"] * 3 + ["=== Done"] * 9)
        ((name, arguments),) = words.read(plan.parsing, tokens).values
        assert name == "edit" and re.fullmatch(EDITS_REGEX, arguments["input"]), json.dumps(arguments)


def test_under_auto_it_leaves_text_and_other_tools_free():
    words = language("added")
    plan = plan_of(words, EDITS, choice="auto")
    calls = [("other", {"a": 1}), ("edit", {"input": EDIT}), ("edit", {"input": "no"})]
    answers = ["Hello", *(FORMATS["hermes"].write([call]) for call in calls)]
    assert [words.accepts(plan, answer) for answer in answers] == [True, True, True, False]


def test_terminals_that_share_their_parts_are_written_once():
    doubled = "\n".join(f"T{n}: T{n + 1} | T{n + 1} T{n + 1}" for n in range(40))
    assert len(plan_of(language("added"), f"start: T0\n{doubled}\nT40: /.+/").grammar.lark) < 20_000


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ("\n", 'no "start:" rule'),
        ("start: rest", "'rest' is not defined"),
        ('start: "a"\nstart: "b"', "defined twice"),
        ('start: ("a"', "where ')' must be"),
        ('start: "a', "a whole string"),
        ("start: A\nA: A", "refers to itself"),
        ("start: A\nA: start", "cannot refer to the rule"),
        ("start: /(?=a)/", "look-around"),
        (r"start: /a\b/", "not a class"),
        ("start: /a/x", "the flag x"),
        ('start: "a"{3,2}', "at least 3"),
        ("%import python.NAME", "where 'common' must be"),
        ("start: %json {}", "'%json' where a name"),
        ("start: " + "(" * 5000, "nested too deeply"),
    ],
    ids=lambda text: text[:20],
)
def test_a_grammar_that_cannot_be_enforced_is_refused_with_the_cause(grammar, cause):
    with pytest.raises(RequestError, match=re.escape(cause)) as refusal:
        plan_of(language("added"), grammar)
    assert refusal.value.field == "tools[1].input_grammar"
