"""A parser's cost is linear in the answer. Work is counted in calls and in bytes allocated, which shows copies."""

import cProfile
import pstats
import tracemalloc

import pytest

from tests.support.parsed_answers import closed, tool
from tokenyard.protocol.tokenizer_pb2 import Parsing
from tokenyard.tokenizer.parsing.answer_parser import AnswerParser, Ending
from tokenyard.tokenizer.parsing.formats import FORMATS

TOOLS = [tool("f", closed(city={"type": "string"}, box={"type": "object"}))]
CALL = ("f", {"city": '<parameter name="a"></parameter>x', "box": {"w": [3]}})
OTHER_WAYS = {
    "hermes": '<tool_call>{"id": 7, "arguments": {"a": "b"}, "name": "f"}</tool_call>',
    "mistral": "[TOOL_CALLS]f[CALL_ID]a[ARGS]{}",
}
LONG = 50_000


def parser_for(form):
    return AnswerParser(Parsing(tools=TOOLS, call_format=form, reasoning_parser="qwen3"), 0)


def bytes_allocated(parser, piece):
    """The least of two pushes, since a list that grows is moved now and then."""
    peaks = []
    for _ in range(2):
        tracemalloc.start()
        parser.push(piece)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    return min(peaks)


@pytest.mark.parametrize("form", ["hermes", "llama3_json", "minimax_m2", "mistral", "arguments", "list"])
@pytest.mark.parametrize("filler", [" ", "a"])
def test_in_no_state_does_a_token_copy_the_text_before_it(form, filler):
    calls = FORMATS[form].write([CALL]) + OTHER_WAYS.get(form, "")
    text = f"<think>{calls}</think>\n\n{calls}."
    for cut in range(len(text) + 1):
        parser = parser_for(form)
        parser.push(text[:cut] + filler * LONG)
        assert bytes_allocated(parser, filler) < LONG / 5, text[:cut]


@pytest.mark.parametrize("form", ["qwen3_coder", "glm47", "kimi_k2", "gemma4", "lfm2", "minimax_m3", "openai"])
def test_nowhere_in_a_call_does_a_token_copy_the_text_before_it(form):
    text = FORMATS[form].write([("f", {"city": "x", "box": {"w": [3]}})])
    for cut in range(len(text) + 1):
        for filler in " a":
            parser = parser_for(form)
            parser.push(text[:cut] + filler * LONG)
            assert bytes_allocated(parser, filler) < LONG / 5, text[:cut]


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("form", "start", "repeated"),
    [
        ("hermes", "", " "),
        ("hermes", "<think>", "<tool_call>"),
        ("hermes", "<think>", '<tool_call>{"name": "f", "arguments": {}}</tool_call> or '),
        ("hermes", "", '<tool_call>{"arguments": ["'),
        ("minimax_m2", "<think>", '<minimax:tool_call><invoke name="f"><parameter name="box">'),
        ("minimax_m2", '<minimax:tool_call><invoke name="f"><parameter name="city">', "</parameter>  "),
        ("mistral", "", "[TOOL_CALLS]"),
        ("qwen3_coder", "", "<function="),
        ("glm47", "<tool_call>f<arg_key>city</arg_key><arg_value>", "</arg_value> x"),
        ("gemma4", "<|tool_call>call:f{box:", "[{a:"),
        ("pythonic", "[f(city='", "' x\\u"),
        ("minimax_m3", ']<]minimax[>[<tool_call>]<]minimax[>[<invoke name="f">', "]<]minimax[>[<box>"),
        ("openai", "<|channel|>", "<|channel|>a<|end|>"),
    ],
)
def test_calls_grow_no_faster_than_the_text(form, start, repeated, is_streamed):
    def calls(count):
        parser, pieces = parser_for(form), [start, *[repeated] * count]
        with cProfile.Profile() as profile:
            for piece in pieces if is_streamed else ["".join(pieces)]:
                parser.push(piece)
            parser.push("", Ending.LENGTH)
        return pstats.Stats(profile).total_calls

    assert calls(400) < 4.2 * calls(100)
