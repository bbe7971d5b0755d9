"""Rewrites a conversation in a template's style. No step changes what it is given, or leaves a text out."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...messages.json_text import dump
from ...messages.turns import Turn
from .content import as_parts, join
from .rounds import rewrite_rounds
from .style import Style
from .tool_text import ToolText

_SYSTEM_ROLES = ("system", "developer")


class Conversation(NamedTuple):
    turns: list[Turn]
    tools: list[dict[str, Any]]


def rewrite(conversation: Conversation, style: Style, text: ToolText) -> Conversation:
    turns, tools = conversation
    if style.no_empty_turns:  # The last may be one that the answer continues.
        turns = [*filter(_says_something, turns[:-1]), turns[-1]]
    turns = list(rewrite_rounds(_place_system_turns(turns, style), style, text))
    turns = _give_a_user_turn(turns, style)
    if style.roles_alternate:
        turns = list(_join_neighbours(turns))
    if tools:
        turns, tools = _place_tools(turns, tools, style, text)
    if style.reasoning_as_part:
        turns = [_with_reasoning_part(turn) if "reasoning" in turn else turn for turn in turns]
    return Conversation([_in_parts(turn) if turn["role"] in style.roles_with_parts else turn for turn in turns], tools)


def _says_something(turn: Turn) -> bool:
    is_blank = _is_text(turn) and not turn["content"].strip()
    return not (turn["role"] == "assistant" and is_blank and "tool_calls" not in turn)


def _is_text(turn: Turn) -> bool:
    return isinstance(turn["content"], str)


def _split_off_system(turns: list[Turn]) -> tuple[list[Turn], list[Turn]]:
    first = list(itertools.takewhile(lambda turn: turn["role"] in _SYSTEM_ROLES, turns))
    return first, turns[len(first) :]


def _place_system_turns(turns: list[Turn], style: Style) -> list[Turn]:
    if style.developer_as_system:
        turns = [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in turns]
    first, rest = _split_off_system(turns)
    if style.late_system_in_result:
        rest = _join_system_to_results(rest)
    if style.late_system_as_user or style.system_in_user_turn:
        rest = [turn | {"role": "user"} if turn["role"] in _SYSTEM_ROLES else turn for turn in rest]
    if first and style.system_in_user_turn:
        users = [turn for turn in rest[:1] if turn["role"] == "user"]
        return [_joined([*first, *users]) | {"role": "user"}, *rest[len(users) :]]
    return [_joined(first), *rest] if first and style.one_system_turn else [*first, *rest]


def _join_system_to_results(turns: list[Turn]) -> list[Turn]:
    groups: list[list[Turn]] = []
    for turn in turns:
        if groups and groups[-1][0]["role"] == "tool" and turn["role"] in _SYSTEM_ROLES:
            groups[-1].append(turn)
        else:
            groups.append([turn])
    return [group[0] | {"content": _joined(group)["content"]} for group in groups]


def _give_a_user_turn(turns: list[Turn], style: Style) -> list[Turn]:
    first, rest = _split_off_system(turns)
    if not rest:
        return [_joined(first) | {"role": "user"}] if style.needs_user_turn else turns
    lacks_one = style.needs_user_turn and all(turn["role"] != "user" for turn in rest)
    if lacks_one or (style.starts_with_user and rest[0]["role"] != "user"):
        return [*first, {"role": "user", "content": ""}, *rest]
    return turns


def _join_neighbours(turns: list[Turn]) -> Iterator[Turn]:
    def speaker(turn: Turn) -> object:
        return turn["role"] if turn["role"] in ("user", "assistant") and "tool_calls" not in turn else object()

    return (_joined(list(neighbours)) for _, neighbours in itertools.groupby(turns, speaker))


def _joined(turns: list[Turn]) -> Turn:
    return turns[-1] | {"content": join(*(turn["content"] for turn in turns))} if turns[1:] else turns[0]


def _place_tools(turns: list[Turn], tools: list[dict[str, Any]], style: Style, text: ToolText) -> Conversation:
    if style.tools_as_text:
        return Conversation(_with_offer(turns, text.offer(tools)), [])
    if style.tools_need_description:
        tools = [tool | {"function": {"description": ""} | tool["function"]} for tool in tools]
    if style.tools_in_system_turn:
        system, *rest = turns if turns[0]["role"] == "system" else [{"role": "system", "content": ""}, *turns]
        return Conversation([system | {"tools": dump([tool["function"] for tool in tools])}, *rest], [])
    return Conversation(turns, tools)


def _with_offer(turns: list[Turn], offer: str) -> list[Turn]:
    """Describe the tools in the first turn. A new system turn could be refused, or displace the template's own."""
    first, *rest = turns
    if not offer:
        return turns
    if first["role"] in _SYSTEM_ROLES:
        return [first | {"content": join(first["content"], offer)}, *rest]
    if first["role"] == "user":
        return [first | {"content": join(offer, first["content"])}, *rest]
    return [{"role": "user", "content": offer}, *turns]


def _with_reasoning_part(turn: Turn) -> Turn:
    return turn | {"content": [{"type": "thinking", "thinking": turn["reasoning"]}, *as_parts(turn["content"] or [])]}


def _in_parts(turn: Turn) -> Turn:
    return turn | {"content": as_parts(turn["content"])} if _is_text(turn) else turn
