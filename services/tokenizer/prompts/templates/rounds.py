"""Rewrites a conversation's tool calls and their results. A round is a turn with calls, and the results after it."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterator
from typing import Any

from ...messages.json_text import dump
from ...messages.turns import Turn
from ...parsing.formats.mistral import mistral_id
from ...parsing.formats.sections import kimi_id
from .content import join
from .style import Style
from .tool_text import ToolText

_REASONING = ("reasoning", "reasoning_content")


def rewrite_rounds(turns: list[Turn], style: Style, text: ToolText) -> Iterator[Turn]:
    waiting, numbers = deque(turns), itertools.count()
    while waiting:
        if waiting[0]["role"] != "tool" and "tool_calls" not in waiting[0]:
            yield waiting.popleft()
            continue
        asking, results = waiting.popleft() if "tool_calls" in waiting[0] else None, []
        while waiting and waiting[0]["role"] == "tool":
            results.append(waiting.popleft())
        if asking and style.kimi_ids:
            asking, results = _with_kimi_ids(asking, results, numbers)
        user_follows = bool(waiting) and waiting[0]["role"] != "assistant"
        is_plain = _is_beyond(style, asking, results) or (user_follows and style.plain_if_user_follows)
        if asking and (is_plain or style.calls_as_text):
            yield _without(asking, "tool_calls") | {
                "content": join(asking["content"], text.calls(asking["tool_calls"]))
            }
            asking = None
        own = list(_in_own_form(asking, results, style)) if asking else results
        yield from _results_as_user(own, text) if is_plain or style.results_as_user else own


def _with_kimi_ids(asking: Turn, results: list[Turn], numbers: Iterator[int]) -> tuple[Turn, list[Turn]]:
    """Kimi reads a call's function from its id, and imitates any other form of id that it is shown."""
    calls = [call | {"id": kimi_id(call["function"]["name"], next(numbers))} for call in asking["tool_calls"]]
    places = _calls_answered(asking["tool_calls"], results)
    answers = [result | {"tool_call_id": calls[place]["id"]} for result, place in zip(results, places, strict=True)]
    return asking | {"tool_calls": calls}, answers


def _is_beyond(style: Style, asking: Turn | None, results: list[Turn]) -> bool:
    if asking is None or len(results) > len(asking["tool_calls"]):
        return style.plain_if_no_call
    is_unanswered = len(results) < len(asking["tool_calls"])
    has_text = bool(asking["content"])
    return (is_unanswered and style.plain_if_unanswered) or (has_text and style.plain_if_text_beside_calls)


def _in_own_form(asking: Turn, results: list[Turn], style: Style) -> Iterator[Turn]:
    calls = asking["tool_calls"]
    if style.text_before_calls and asking["content"]:
        yield _without(asking, "tool_calls", *_REASONING * style.reasoning_beside_calls)
        asking = _without(asking, *_REASONING * (not style.reasoning_beside_calls)) | {"content": ""}
    places = _calls_answered(calls, results)
    answers = [_result(result, calls[place], style) for result, place in zip(results, places, strict=True)]
    if not style.one_call_a_turn:
        yield _asking(asking, calls, style)
        yield from answers
        return
    by_call = defaultdict(list)
    for answer, place in zip(answers, places, strict=True):
        by_call[place].append(answer)
    for place, call in enumerate(calls):
        yield _asking({"role": "assistant", "content": ""} if place else asking, [call], style)
        yield from by_call[place]


def _calls_answered(calls: list[dict[str, Any]], results: list[Turn]) -> list[int]:
    """For each result, the index of its call. They are matched by id, or else by position."""
    by_id = {call["id"]: place for place, call in enumerate(calls)}
    if len(by_id) < len(calls):
        by_id = {}
    return [by_id.get(result.get("tool_call_id"), min(place, len(calls) - 1)) for place, result in enumerate(results)]


def _asking(turn: Turn, calls: list[dict[str, Any]], style: Style) -> Turn:
    if style.arguments_as_text:
        calls = [
            call | {"function": call["function"] | {"arguments": dump(call["function"]["arguments"])}} for call in calls
        ]
    if style.mistral_ids:
        calls = [call | {"id": mistral_id(call["id"])} for call in calls]
    return turn | {"tool_calls": calls, "content": turn["content"] or (None if style.null_content_with_calls else "")}


def _result(result: Turn, call: dict[str, Any], style: Style) -> Turn:
    result = {"tool_call_id": call["id"]} | result
    if style.results_need_name:
        result = {"name": call["function"]["name"]} | result
    return result | {"tool_call_id": mistral_id(result["tool_call_id"])} if style.mistral_ids else result


def _results_as_user(turns: list[Turn], text: ToolText) -> Iterator[Turn]:
    yield from (turn for turn in turns if turn["role"] != "tool")
    if results := [text.result(turn["content"]) for turn in turns if turn["role"] == "tool"]:
        yield {"role": "user", "content": join(*results, gap="\n")}


def _without(turn: Turn, *keys: str) -> Turn:
    return {key: value for key, value in turn.items() if key not in keys}
