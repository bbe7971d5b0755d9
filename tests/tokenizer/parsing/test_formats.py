"""Each format reads what it writes, what its models write instead, and any damaged text alike at any split."""

import json
import random

import pytest

from tests.support.parsed_answers import OTHER_SYNTAXES, closed, however_cut, language_of, parse, tool
from tokenyard.protocol.tokenizer_pb2 import Parsing
from tokenyard.tokenizer.parsing.answer_parser import Ending
from tokenyard.tokenizer.parsing.formats import FORMATS
from tokenyard.tokenizer.parsing.reasoning import REASONING_PARSERS

STRING = {"type": "string"}
BOX = closed(w={"type": "array", "items": {"type": "number"}}, label=STRING)
TYPED = closed(
    city=STRING, days={"type": "integer"}, hot={"type": "boolean"}, note={"type": ["string", "null"]}, box=BOX
)
TOOLS = [tool("f", TYPED), tool("mcp.get:all")]
NAMED = [name for name in FORMATS if name != "arguments"]
M3 = "]<]minimax[>["


def parsing(form, **more):
    return Parsing(tools=TOOLS, call_format=form, **more)


def random_calls(chance):
    def text():
        return "".join(chance.choices([*"\"'\\\n\t <>{}[](),:=é🦩", "12", "true", "word"], k=chance.randrange(6)))

    arguments = {
        "city": text(),
        "days": chance.randint(-9, 99),
        "hot": chance.random() < 0.5,
        "note": chance.choice([None, "x" + text()]),
        "box": {"label": text(), "w": [chance.random() for _ in range(chance.randrange(3))]},
    }
    some = dict(chance.sample(sorted(arguments.items()), chance.randint(1, 5)))
    return chance.choice([[("f", some)], [("mcp.get:all", {}), ("f", some)]])


@pytest.mark.parametrize("form", NAMED)
def test_what_a_format_writes_is_read_back(form):
    chance, words = random.Random(form), language_of("special", form)
    for _ in range(8):
        text = FORMATS[form].write(calls := random_calls(chance))
        joined = words.read(parsing(form), words.encode(text))
        assert (joined.values, joined.content, joined.ends_with_calls) == (calls, "", True), text
        assert parse(parsing(form), [text]) == joined


@pytest.mark.parametrize("form", [*OTHER_SYNTAXES, "minimax_m3", "openai", "muse_glimmer"])
def test_a_damaged_answer_is_the_same_streamed_and_whole(form):
    chance = random.Random(form)
    for _ in range(60):
        name = chance.choice(["", "qwen3", "gemma4", "minimax_m3", "ernie45", "openai_gptoss"])
        marks = REASONING_PARSERS[name or "qwen3"]
        pieces = [FORMATS[form].write(random_calls(chance)), marks.start, marks.end, "Hm. ", *"\n\"'\\,<"]
        text = "".join(chance.choices(pieces, [8, 2, 2, 2, *[1] * 6], k=4))
        for _ in range(chance.randrange(3)):
            at = chance.randrange(len(text) + 1)
            text = text[:at] + chance.choice([*pieces[1:], *FORMATS[form].markers]) + text[at + chance.randrange(9) :]
        how, ending = parsing(form, reasoning_parser=name, is_thinking=chance.random() < 0.3), chance.choice([*Ending])
        whole = parse(how, [text], ending)
        assert parse(how, [*text, ""], ending) == whole, text
        assert not whole.ends_with_calls or all(isinstance(arguments, dict) for _, arguments in whole.values)
        assert whole.calls or name or FORMATS[form].stops or whole.content == text


@pytest.mark.parametrize(
    ("form", "text", "content", "arguments"),
    [
        (
            "qwen3_coder",
            "So.\n<function=f>\n<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>",
            "So.",
            {"days": 3},
        ),
        (
            "qwen3_coder",
            "<tool_call><function=f><parameter=city>\n\na\n\n</parameter></function>",
            "",
            {"city": "\na\n"},
        ),
        ("qwen3_coder", "<tool_call><function=f><parameter=city>a</parameter></function>", "", {"city": "a"}),
        (
            "seed_oss",
            "<seed:tool_call><function=f><parameter=box>{'w': (1,), 'on': True}</parameter>"
            "<parameter=city>a\n</parameter><parameter=note>None</parameter></function></seed:tool_call>",
            "",
            {"box": {"w": [1], "on": True}, "city": "a\n", "note": None},
        ),
        ("glm45", "<tool_call>f</tool_call>", "", {}),
        (
            "glm47",
            "On it.\n<tool_call>f\n<arg_key>city</arg_key>\n<arg_value>7</arg_value>\n</tool_call>",
            "On it.",
            {"city": "7"},
        ),
        (
            "deepseek_v4",
            '<｜DSML｜tool_calls><｜DSML｜invoke name="f">'
            '<｜DSML｜parameter name="a" string="false">1</｜DSML｜parameter>'
            '<｜DSML｜parameter name="note" string="true">null</｜DSML｜parameter>'
            "</｜DSML｜invoke></｜DSML｜tool_calls>",
            "",
            {"a": 1, "note": "null"},
        ),
        ("kimi_k2", "<|tool_calls_section_begin|> <|tool_call_begin|> f:7 <|tool_call_argument_begin|> {}", "", {}),
        (
            "gemma4",
            '<|tool_call>call:f{city:123, days:<|"|>3<|"|>,note:None}',
            "",
            {"city": "123", "days": 3, "note": None},
        ),
        (
            "gemma4",
            '<|tool_call>call:f{"city": "a\\nb", box:{<|"|>a:b<|"|>:[]}}',
            "",
            {"city": "a\nb", "box": {"a:b": []}},
        ),
        (
            "pythonic",
            """[f(city='it's "so"', days="3", hot="True",)]""",
            "",
            {"city": 'it\'s "so"', "days": 3, "hot": True},
        ),
        ("pythonic", r"""[f(city='\x41\101\U0001F9A9\ud83e\udda9\d\'\x4')]""", "", {"city": "AA🦩🦩\\d'\\x4"}),
        ("pythonic", '[f(city="""a",\nb""", note=New York)] Done.', " Done.", {"city": 'a",\nb', "note": "New York"}),
        ("llama4_pythonic", "So: <|python_start|>[f()]<|python_end|>", "So:", {}),
        ("granite", '<tool_call>[{"arguments": {"days": 3}, "name": "f"}]', "", {"days": 3}),
        ("internlm", '<|action_start|><|plugin|>{"name": "f", "arguments": {}}\n<|action_end|>', "", {}),
        (
            "minimax_m3",
            f'{M3}<tool_call>{M3}<invoke name="f">{M3}<box>{M3}<w>{M3}</w>{M3}<x>{M3}<item>1{M3}</item>{M3}</x>'
            f"{M3}</box>{M3}</invoke>",
            "",
            {"box": {"w": [], "x": ["1"]}},
        ),
    ],
)
def test_other_ways_of_writing_a_call_are_read(form, text, content, arguments):
    joined = however_cut(parsing(form), text)
    assert (joined.content, joined.values, joined.ends_with_calls) == (content, [("f", arguments)], True)


@pytest.mark.parametrize(
    ("written", "arguments"),
    [
        ("city>\nv\n<parameter=days>\n3\n</parameter>", {"city": "v", "days": 3}),
        ("days>\n3\n<parameter=city>\nv", {"days": 3, "city": "v"}),
        ("city>\n<parameter=days>\n3", {"city": "", "days": 3}),
        ("city>\nv <parameter=days>\n</parameter>", {"city": "v <parameter=days>"}),
        ("city>\nv\n<parameter=other>\n</function>.", {"city": "v\n<parameter=other>\n</function>."}),
        ("days>\n3\n<parameter=city>\n<parameter=days>\n</parameter>", {"days": 3, "city": "<parameter=days>"}),
    ],
)
def test_a_value_that_is_not_closed_swallows_no_later_parameter_or_call(written, arguments):
    call = f"<tool_call>\n<function=f>\n<parameter={written}\n</function>\n</tool_call>"
    joined = however_cut(parsing("qwen3_coder"), f"{call}\n{call}")
    assert (joined.content, joined.values, joined.ends_with_calls) == ("", [("f", arguments)] * 2, True)


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("qwen3_coder", "Write <function=name> and </function>."),
        ("glm47", "A <tool_call> tag is closed by </tool_call>."),
        ("glm47", "<tool_call>f"),
        ("gemma4", "<|tool_call>call: me"),
        ("pythonic", "[a link](there)"),
        ("pythonic", "[print(x=1)]"),
        ("phi4_mini_json", "import functools\nfunctools[0]"),
        ("xlam", '[{"name": "Ada", "arguments": {}}]'),
    ],
)
def test_text_that_only_looks_like_a_call_is_content(form, text):
    joined = however_cut(parsing(form), text)
    assert (joined.content, joined.calls) == (text, [])


def test_a_call_without_its_opener_cannot_get_round_a_strict_schema():
    text, how = "<function=f>\n</function>", Parsing(tools=[tool("f", TYPED, strict=True)], call_format="qwen3_coder")
    assert (parse(how, [text]).content, parse(how, [text]).calls) == (text, [])


def test_a_minimax_m3_call_that_is_cut_keeps_its_values():
    text = FORMATS["minimax_m3"].write([("f", {"city": "QQ", "days": 77, "box": {"w": [7]}})])
    for cut in range(len(text)):
        joined = parse(parsing("minimax_m3"), [text[:cut]], Ending.STOP_STRING)
        kept = "".join(call[2] for call in joined.calls) + joined.content
        assert not joined.ends_with_calls and all(kept.count(each) == text[:cut].count(each) for each in "Q7")


@pytest.mark.parametrize(("form", "start"), [("gemma4", "<|tool_call>call:f{box:"), ("pythonic", "[f(box=")])
def test_values_may_be_nested_more_deeply_than_python_recurses(form, start):
    assert parse(parsing(form), [start + "[" * 2000]).calls[0][2] == '{"box": ' + "[" * 2000


def test_kimis_ids_name_the_function_and_go_on_from_the_conversations_count():
    text = FORMATS["kimi_k2"].write([("f", {}), ("mcp.get:all", {})])
    joined = parse(parsing("kimi_k2", earlier_calls=3), [text])
    assert [call[0] for call in joined.calls] == ["functions.f:3", "functions.mcp.get:all:4"]


@pytest.mark.parametrize(
    ("name", "prompt_end", "text", "reasoning", "content"),
    [
        ("gemma4", "<|turn>model\n", "<|channel>thought\nHm.<channel|>Yes.", "Hm.", "Yes."),
        ("gemma4", "<tool_response|>", "<|channel>thought\nHm.<channel|>Yes.", "Hm.", "Yes."),
        ("gemma4", "<tool_response|>", "<channel|>Yes.", "", "Yes."),
        ("gemma4", "<tool_response|><|channel>thought\n", "Hm.<channel|>Yes.", "Hm.", "Yes."),
        ("gemma4", "<|channel>thought\n<channel|>", "So <|channel>thought\nHm.<channel|>yes.", "Hm.", "So yes."),
        ("glm45", "<|assistant|>", "\n<think>Hm.</think>\nYes.", "Hm.", "Yes."),
        ("deepseek_v3", "<｜Assistant｜></think>", "Yes.", "", "Yes."),
        ("kimi_k2", "<|im_middle|>", "Yes.", "", "Yes."),
        ("kimi_k2", "<|im_middle|><think>", "Hm.</think>Yes.", "Hm.", "Yes."),
        ("mistral", "[/INST]", "[THINK]Hm.[/THINK]Yes.", "Hm.", "Yes."),
        ("minimax_m3", "ai\n", "</mm:think>Yes.", "", "Yes."),
        ("ernie45", "<think>\n", "Hm.</think>\n<response>\nA\n</response> B\n</response>\n", "Hm.", "A\n</response> B"),
        ("hunyuan_a13b", "</think>\n", "<answer>\nYes.\n</answer>", "", "Yes."),
        ("granite", "", "Here is my thought process: Hm. Here is my response:Yes.", " Hm. ", "Yes."),
        ("seed_oss", "assistant\n", "<seed:think>Hm.</seed:think>\nYes.", "Hm.", "Yes."),
    ],
)
@pytest.mark.parametrize("markers", ["text", "special"])
def test_each_familys_reasoning_is_set_apart(markers, name, prompt_end, text, reasoning, content):
    words = language_of(markers, None, name)
    how = words.plan(reasoning=name, prompt_end=prompt_end).parsing or Parsing()
    joined = words.read(how, words.encode(text))
    assert (joined.reasoning, joined.content) == (reasoning, content)


@pytest.mark.parametrize("form", ["qwen3_coder", "glm47", "kimi_k2", "deepseek_v32", "gemma4", "lfm2"])
def test_a_call_may_end_the_reasoning_that_it_does_not_close(form):
    call = FORMATS[form].write([("f", {"city": "Oslo"})])
    joined = however_cut(parsing(form, reasoning_parser="qwen3", is_thinking=True), f"Not {call}, but {call}", stride=9)
    assert (joined.reasoning, json.loads(joined.calls[0][2])) == (f"Not {call}, but ", {"city": "Oslo"})
    assert len(joined.calls) == 1 and joined.ends_with_calls
