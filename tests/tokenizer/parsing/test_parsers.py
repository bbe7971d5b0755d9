import json
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.parsed_answers import MARKERS, OTHER_SYNTAXES, closed, however_cut, language, parse, tool
from tokenyard.common.settings.tokenizer import TokenizerSettings
from tokenyard.protocol.tokenizer_pb2 import Parsing
from tokenyard.tokenizer.parsing.answer_parser import AnswerParser, Ending
from tokenyard.tokenizer.parsing.formats import FORMATS
from tokenyard.tokenizer.parsing.reasoning import REASONING_PARSERS, Reasoning

TYPED = closed(
    city={"type": "string"},
    zip={"type": "string"},
    days={"type": "integer"},
    hot={"type": "boolean"},
    box={"$ref": "#/$defs/Box"},
    note={"anyOf": [{"type": "string"}, {"type": "null"}]},
) | {"$defs": {"Box": {"type": "object"}}}
TOOLS = [tool("f", TYPED), tool("g")]
PARSERS = ("hermes", "llama3_json", "minimax_m2", "mistral")
BOX, NOTHING = ("f", {"box": {"w": 3}}), ("g", {})
TRICKY = ("f", {"city": 'a "</tool_call>" } \\ \n 🦩'})


def invoke(name, **values):
    lines = "".join(f'<parameter name="{key}">{value}</parameter>\n' for key, value in values.items())
    return f'<invoke name="{name}">\n{lines}</invoke>\n'


def block(*calls):
    return f"<minimax:tool_call>\n{''.join(calls)}</minimax:tool_call>"


F, G = '{"name": "f", "arguments": {"box":{"w":3}}}', '{"name": "g", "arguments": {}}'
LLAMA_F, LLAMA_G = F.replace("arguments", "parameters"), G.replace("arguments", "parameters")
# A format, what a model wrote, and the content and calls that it meant.
WRITTEN = [
    ("hermes", f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>\n", "", [BOX, NOTHING]),
    ("hermes", f"Let me look.\n\n<tool_call>{G}</tool_call> Done.", "Let me look. Done.", [NOTHING]),
    ("hermes", '<tool_call>\n{"arguments": {"box": {"w": 3}}, "name": "f"}\n</tool_call>', "", [BOX]),
    ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"box\\": {\\"w\\": 3}}"}</tool_call>', "", [BOX]),
    ("hermes", '<tool_call>{"name": "g"}</tool_call>', "", [NOTHING]),
    ("hermes", f"<tool_call>\n{G}", "", [NOTHING]),
    ("hermes", f"<tool_call>{json.dumps({'name': 'f', 'arguments': TRICKY[1]})}</tool_call>", "", [TRICKY]),
    ("hermes", f"<tool_call>oops<tool_call>{G}</tool_call>", "<tool_call>oops", [NOTHING]),
    ("llama3_json", LLAMA_F, "", [BOX]),
    ("llama3_json", f"<|python_tag|>{LLAMA_F}; {G};", "", [BOX, NOTHING]),
    ("llama3_json", f"\n{LLAMA_F}\n{LLAMA_G}\nThere.", "\nThere.", [BOX, NOTHING]),
    ("llama3_json", 'So: <|python_tag|>{"type": "function", "name": "g", "parameters": {}}', "So:", [NOTHING]),
    ("mistral", f"[TOOL_CALLS] [{F}, {G}]", "", [BOX, NOTHING]),
    ("mistral", '[TOOL_CALLS][{"name": "g", "arguments": {}, "id": "abcdefghi"}]', "", [NOTHING]),
    ("mistral", 'On it.[TOOL_CALLS]f[ARGS]{"box":{"w":3}}[TOOL_CALLS]g[ARGS]{}', "On it.", [BOX, NOTHING]),
    ("mistral", "[TOOL_CALLS]g[CALL_ID]abcdefghi[ARGS]{}[TOOL_CALLS]g{}", "", [NOTHING, NOTHING]),
    ("minimax_m2", "Sure.\n" + block(invoke("f", box='{"w":3}'), invoke("g")), "Sure.", [BOX, NOTHING]),
    ("minimax_m2", block(invoke("g")) + "\n" + block(invoke("f", **TRICKY[1])), "", [NOTHING, TRICKY]),
    (
        "minimax_m2",
        block(
            invoke("f", zip="007", city=" 12\n", days=" 3", hot="True", note="null", other="4"), invoke("f", note="5")
        ),
        "",
        [
            ("f", {"zip": "007", "city": " 12\n", "days": 3, "hot": True, "note": None, "other": "4"}),
            ("f", {"note": "5"}),
        ],
    ),
    ("minimax_m2", block(invoke("f", days="many", box="NaN")), "", [("f", {"days": "many", "box": "NaN"})]),
    ("list", f"[{F}, {G}]", "", [BOX, NOTHING]),
    ("arguments", '{"box":{"w":3}}', "", [BOX]),
]
NOT_CALLS = [
    ("hermes", "Wrap it in <tool_call> and </tool_call>. <tool_ca"),
    ("hermes", ' <tool_call>{"name": 3}</tool_call>\n'),
    ("hermes", '<tool_call>{"name": "\\ud800", "arguments": {}}</tool_call>'),
    ("hermes", '<tool_call>{"name": "f", "arguments": [1]}</tool_call>'),
    ("hermes", '<tool_call>{"arguments": ' + "[" * 2000 + "]" * 2000 + ', "name": "f"}'),
    ("llama3_json", '{"name": "Ada", "parameters": {}}'),
    ("llama3_json", '{"name": "f"}'),
    ("llama3_json", f"For example: {LLAMA_G}"),
    ("llama3_json", "<|python_tag|>print(1)"),
    ("mistral", "[TOOL_CALLS] I cannot {really}"),
    ("mistral", "[TOOL_CALLS][]"),
    ("minimax_m2", "<minimax:tool_call>\n<invoke>\n</minimax:tool_call>"),
]
THOUGHTS = ["", "<think>\nHm <tool_call>.\n</think>\n\n", "Hm.</think>\n", "<think>Hm."]
FRAGMENTS = [
    *MARKERS,
    *'{}[]",:;\\< \n\t\0',
    "</parameter>",
    '<parameter name="days">',
    "</invoke>",
    '"name"',
    "f",
    "<tool",
]


def parsing(form, **more):
    return Parsing(tools=TOOLS, call_format=form, **more)


@pytest.mark.parametrize(("form", "text", "content", "calls"), WRITTEN)
def test_calls_get_their_values_wherever_the_text_is_split(form, text, content, calls):
    whole = parse(parsing(form), [text])
    assert (whole.content, whole.values, whole.ends_with_calls) == (content, calls, True)
    ids = {call[0] for call in whole.calls}
    assert len(ids) == len(calls)
    assert all(re.fullmatch("[a-zA-Z0-9]{9}" if form == "mistral" else r"call_\w{24}", each) for each in ids)
    assert parse(parsing(form), list(text)) == whole
    for cut in range(len(text) + 1):
        assert parse(parsing(form), [text[:cut], text[cut:]]) == whole
    only = parse(parsing(form, one_call=True), list(text))
    assert (only.values, only.ends_with_calls) == (calls[:1], True)


@pytest.mark.parametrize(("form", "text"), NOT_CALLS, ids=lambda value: value[:30])
def test_what_is_no_call_is_content_to_the_letter(form, text):
    for pieces in ([text], list(text)):
        joined = parse(parsing(form), pieces)
        assert (joined.content, joined.calls, joined.ends_with_calls) == (text, [], False)


def test_broken_arguments_are_kept_and_swallow_no_later_call():
    first = '<tool_call>{"name": "f", "arguments": '
    joined = parse(parsing("hermes"), [first + "{'a': 1}}</tool_call>"])
    assert (joined.calls[0][2], joined.content, joined.ends_with_calls) == ("{'a': 1}", "", False)
    joined = parse(parsing("hermes"), [first + '{"a": [1}</tool_call><tool_call>' + G])
    assert [call[1:] for call in joined.calls] == [["f", '{"a": [1}'], ["g", "{}"]]
    assert (joined.content, joined.ends_with_calls) == ("</tool_call>", False)


@pytest.mark.parametrize("ending", [Ending.STOP_STRING, Ending.LENGTH])
@pytest.mark.parametrize("form", [*PARSERS, *OTHER_SYNTAXES, "arguments", "list"])
def test_an_answer_that_is_cut_within_a_call_keeps_its_text_and_does_not_end_with_calls(form, ending):
    text = FORMATS[form].write([("f", {"city": "QQ QQ", "days": 777, "box": {"Q": 7}})])
    for cut in range(len(text)):
        joined = parse(parsing(form), [text[:cut]], ending)
        kept = "".join(call[2] for call in joined.calls) + joined.content
        assert not joined.ends_with_calls and re.findall("[Q7]", kept) == re.findall("[Q7]", text[:cut])
        assert joined.calls or joined.content == text[:cut]
    assert parse(parsing(form), [text], ending).ends_with_calls == (ending is Ending.STOP_STRING)


@pytest.mark.parametrize("form", FORMATS)
def test_arguments_are_sent_while_they_are_written(form):
    text = FORMATS[form].write([("f", {"city": "Oslo and more"})])
    _, parsed = AnswerParser(parsing(form), 0).push(text[: text.index(" and")])
    assert [(call.name, call.arguments) for call in parsed.tool_calls] == [("f", '{"city": "Oslo')]


@st.composite
def damaged(draw, form):
    """What a model might write, with parts cut out and parts put in."""
    samples = st.sampled_from([text for each, text, *_ in WRITTEN if each == form] or ["Hello"])
    text = draw(st.sampled_from(THOUGHTS)) + "".join(draw(st.lists(samples, min_size=1, max_size=2)))
    for at, length, new in draw(
        st.lists(st.tuples(st.floats(0, 1), st.integers(0, 9), st.sampled_from(FRAGMENTS)), max_size=3)
    ):
        text = text[: int(at * len(text))] + new + text[int(at * len(text)) + length :]
    return text


@pytest.mark.parametrize("form", ["", *PARSERS, "arguments", "list"])
@given(st.data(), st.sampled_from(["", *REASONING_PARSERS]), st.booleans(), st.booleans(), st.sampled_from(Ending))
def test_streamed_equals_not_streamed(form, data, reasoning, is_thinking, one_call, ending):
    text = data.draw(damaged(form))
    how = parsing(form, reasoning_parser=reasoning, is_thinking=is_thinking, one_call=one_call)
    whole = parse(how, [text], ending)
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    assert parse(how, [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)], ending) == whole
    assert parse(how, [*text, ""], ending) == whole
    if whole.ends_with_calls:
        assert all(isinstance(arguments, dict) for _, arguments in whole.values)
    if not whole.calls and not reasoning:
        assert whole.content == text


@pytest.mark.parametrize(
    ("name", "prompt_end", "text", "reasoning", "content"),
    [
        ("qwen3", "assistant\n", "<think>\nHm.\n</think>\n\nYes.", "\nHm.\n", "Yes."),
        ("qwen3", "assistant\n", " Use <think> tags.", "", " Use <think> tags."),
        ("qwen3", "<think>\n", "Hm.</think>\n\nYes.</think>", "Hm.", "Yes.</think>"),
        ("qwen3", "<think>\n\n</think>\n\n", "<think>Yes.", "", "<think>Yes."),
        ("deepseek_r1", "<think>\n", "Hm.\n</think>\n\nYes.", "Hm.\n", "Yes."),
        ("deepseek_r1", "Assistant:", "<think>Hm.</think>Yes.", "Hm.", "Yes."),
        ("deepseek_r1", "Assistant:", "Hm.</think>Yes.", "Hm.", "Yes."),
        ("deepseek_r1", "<think>\n", "Hm, and </thi", "Hm, and </thi", ""),
        ("deepseek_r1", "</think>", "Yes.", "", "Yes."),
        ("minimax_m2", "ai\n<think>\n", "Hm.\n</think>\n\nYes.", "Hm.\n", "Yes."),
        ("minimax_m2_append_think", "ai\n<think>\n", "Hm.\n</think>\n\nYes.", "", "<think>Hm.\n</think>\n\nYes."),
        ("minimax_m2_append_think", "ai\n", "<think>Hm.", "", "<think>Hm."),
    ],
)
@pytest.mark.parametrize("markers", ["text", "special"])
def test_reasoning_is_set_apart_according_to_how_the_prompt_ends(markers, name, prompt_end, text, reasoning, content):
    words = language(markers)
    plan = words.plan(reasoning=name, prompt_end=prompt_end, last="What is <think>?")
    if plan.parsing:
        joined = words.read(plan.parsing, words.encode(text))
        assert (joined.reasoning, joined.content) == (reasoning, content)
    else:
        assert (reasoning, content) == ("", text)


@pytest.mark.parametrize(("last", "is_thinking"), [("<think>Hm", True), ("<think>Hm</think>So", False), ("So", False)])
def test_a_continued_message_says_whether_the_reasoning_is_over(last, is_thinking):
    plan = language("text").plan(reasoning="deepseek_r1", prompt_end=last, last=last, continue_final_message=True)
    assert bool(plan.parsing and plan.parsing.is_thinking) == is_thinking


@pytest.mark.parametrize("form", PARSERS)
@pytest.mark.parametrize(
    ("text", "reasoning", "content", "count"),
    [
        ("Hm.\nCALL", "Hm.\n", "", 1),
        ("CALL\nCALL\n", "", "", 2),
        ("Hm.CALL\n</think>\n\n", "Hm.", "", 1),
        ("Hm.CALL</think>\n\nOn it.", "Hm.", "On it.", 1),
        ("I write OPEN first, so:\nCALL", "I write OPEN first, so:\n", "", 1),
        ("Not CALL, but CALL", "Not CALL, but ", "", 1),
        ("Like CALL, but no.</think>No.", "Like CALL, but no.", "No.", 0),
        ("It starts with OPEN</think>Yes.", "It starts with OPEN", "Yes.", 0),
        ("A draft: CALL</think>\n\nCALL", "A draft: CALL", "", 1),
        ("A draft: CALL\n</think>\n\nOn it.\nCALL", "A draft: CALL\n", "On it.", 1),
        ("Such as OTHER</think>Yes.", "Such as OTHER", "Yes.", 0),
        ("Such as HALF</think>Yes.", "Such as HALF", "Yes.", 0),
        ("Such as HALF</think>CALL", "Such as HALF", "", 1),
    ],
)
def test_calls_that_the_reasoning_ends_with_count_and_quoted_ones_do_not(form, text, reasoning, content, count):
    opener, oslo = FORMATS[form].opener, ("f", {"city": "Oslo"})
    call, other = (opener + FORMATS[form].write([each]).removeprefix(opener) for each in (oslo, ("other", {})))
    words = {"CALL": call, "OTHER": other, "OPEN": opener, "HALF": call[: call.index("slo")]}
    text, reasoning = (re.sub("|".join(words), lambda word: words[word[0]], each) for each in (text, reasoning))
    joined = however_cut(parsing(form, reasoning_parser="qwen3"), "<think>" + text)
    assert (joined.reasoning, joined.content, joined.values) == (reasoning, content, [oslo] * count)
    assert joined.ends_with_calls == bool(count)


@pytest.mark.parametrize("name", [name for name, each in REASONING_PARSERS.items() if type(each) is Reasoning])
@pytest.mark.parametrize("is_closed", [False, True])
def test_every_reasoning_parser_with_tags_lets_a_call_end_the_reasoning(name, is_closed):
    end = REASONING_PARSERS[name].end * is_closed
    joined = however_cut(parsing("minimax_m2", reasoning_parser=name, is_thinking=True), f"Hm{block(invoke('g'))}{end}")
    assert joined.values == [NOTHING]
    assert (joined.reasoning, joined.content) == (("", f"<think>Hm{end}") if "append" in name else ("Hm", ""))


def test_a_call_in_the_reasoning_that_is_cut_short_keeps_its_arguments():
    how = parsing("hermes", reasoning_parser="qwen3", is_thinking=True)
    joined = however_cut(how, f"Hm<tool_call>{F[:-5]}", Ending.LENGTH)
    assert (joined.reasoning, joined.calls[0][1:], joined.ends_with_calls) == ("Hm", ["f", '{"box":{"w"'], False)


def test_a_strict_tool_is_called_only_where_its_grammar_holds():
    how = Parsing(tools=[tool("g", strict=True)], call_format="hermes", reasoning_parser="qwen3", is_thinking=True)
    joined = parse(how, [f"<tool_call>{G}</tool_call></think>\n\n"])
    assert (joined.reasoning, joined.calls) == (f"<tool_call>{G}</tool_call>", [])


# Each has a call whose arguments are `ARGUMENTS`, or hold them as `box`.
RAW_CALLS = [
    ("hermes", '<tool_call>{"name": "f", "arguments": {"box":\n\tARGUMENTS}}</tool_call>'),
    ("hermes", '<tool_call>{"arguments": {"box": ARGUMENTS},\n"name": "f"}</tool_call>'),
    ("hermes", '<tool_call>{"name": "f", "arguments": "{\\"box\\": QUOTED}"}</tool_call>'),
    ("llama3_json", '{"name": "f", "parameters": {"box": ARGUMENTS}}'),
    ("mistral", '[TOOL_CALLS][{"name": "f", "arguments": {"box": ARGUMENTS}}]'),
    ("mistral", '[TOOL_CALLS]f[ARGS]{"box": ARGUMENTS}'),
    ("minimax_m2", block(invoke("f", box="ARGUMENTS"))),
    ("list", '[{"name": "f", "arguments": {"box": ARGUMENTS}}]'),
    ("arguments", '{"box": ARGUMENTS}'),
]


@pytest.mark.parametrize(("form", "text"), RAW_CALLS)
@settings(max_examples=20)
@given(st.text('\t\n\r\0\x1f\x7f\\"n {', max_size=8))
def test_raw_control_characters_in_strings_come_out_escaped(form, text, value):
    string = '"' + value.replace("\\", "\\\\").replace('"', '\\"') + '"'
    arguments = f"{{{string}:\n[{string}]}}"
    text = text.replace("ARGUMENTS", arguments).replace("QUOTED", json.dumps(arguments)[1:-1])
    joined = parse(parsing(form), [text])
    assert (joined.values, joined.ends_with_calls) == ([("f", {"box": {value: [value]}})], True)
    assert parse(parsing(form), list(text)) == joined


def test_a_backslash_before_a_raw_newline_is_kept():
    assert however_cut(parsing("arguments"), '{"city": "ls \\\n -l"}').values == [("f", {"city": "ls \\\n -l"})]


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize(
    "value",
    [
        "Close it with </parameter>, always.",
        "</parameter>",
        "</parameter></parameter> \n x",
        'grep <parameter name="zip">',
        '<list>\n <parameter name="a">1</parameter>\n <parameter name="b">2</parameter>\n </list>',
    ],
)
def test_a_minimax_value_may_hold_the_tag_that_ends_one(value, strict):
    words, schema = language("text"), closed(city={"type": "string"}, box={"type": "array"}, zip={"type": "string"})
    plan = words.plan("minimax_m2", tools=[tool("f", schema, strict)])
    call = ("f", {"city": value, "box": [value.replace('"', "'")[:30]], "zip": value})
    text = FORMATS["minimax_m2"].write([call])
    joined = however_cut(plan.parsing, text)
    assert (joined.values, joined.content, joined.ends_with_calls) == ([call], "", True)
    assert not strict or words.accepts(plan, text)


def test_a_minimax_value_does_not_swallow_the_next_parameter_after_a_stray_comma():
    plan = language("text").plan("minimax_m2", tools=[tool("f", closed(a={"type": "string"}, b={"type": "string"}))])
    text = FORMATS["minimax_m2"].write([("f", {"a": "1", "b": "2"})]).replace("</parameter>", "</parameter>,", 1)
    joined = however_cut(plan.parsing, text)
    assert not joined.ends_with_calls and '<parameter name="b">2' in joined.content


@pytest.mark.parametrize("form", PARSERS)
def test_special_markers_are_seen_and_other_special_tokens_skipped(form):
    words = language("special")
    joined = words.read(parsing(form), words.encode("</s>" + FORMATS[form].write([BOX]) + "<think></s>"))
    assert (joined.content, joined.values) == ("", [BOX])


@pytest.mark.parametrize("form", PARSERS)
@pytest.mark.parametrize("markers", ["text", "special"])
def test_an_answer_goes_on_from_its_replayed_tokens_as_if_it_had_not_moved(form, markers):
    words, chance = language(markers), random.Random(0)
    how = parsing(form, reasoning_parser="qwen3")
    text = "<think>é</think>\n\n" + FORMATS[form].write([TRICKY, BOX]) + " \n"
    tokens = words.encode(text)
    for moved_at in range(1, len(tokens), 5):
        start = chance.randrange(len(text) - 9)
        opened = {"stop": [text[start : start + 9] + "!", '"w": 3'], "min_tokens": chance.choice([0, len(tokens) - 4])}
        assert words.read(how, tokens, moved_at, **opened) == words.read(how, tokens, **opened)


def test_the_flags_offer_the_parsers_that_there_are():
    choices = {
        name: set(field.metadata["flag"].choices)
        for name, field in TokenizerSettings.__dataclass_fields__.items()
        if "parser" in name
    }
    assert choices == {
        "tool_call_parser": FORMATS.keys() - {"list", "arguments"} | {"auto"},
        "reasoning_parser": {*REASONING_PARSERS, "auto"},
    }
