"""Puts tools and calls into a conversation's text, for a chat template that would drop them."""

from typing import Any

from ..protocol.common_pb2 import ChatOptions
from .json_text import dump
from .parsing.formats import FORMATS, CallFormat
from .turns import Turn, tool_choice


def describe_tools(turns: list[Turn], tools: list[dict[str, Any]], chat: ChatOptions, parser: str | None) -> None:
    """The first turn gets the note: a new system turn could be refused, or displace the template's own."""
    if tool_choice(chat) == "none":
        return
    offered = [dump(tool["function"]) for tool in tools if chat.tool_name in ("", tool["function"]["name"])]
    form = FORMATS[parser or ("arguments" if chat.tool_name else "list")]
    example = form.write([(chat.tool_name or "NAME", {"KEY": "VALUE"})])
    verb = "can" if tool_choice(chat) == "auto" else "must"
    note = "\n".join([f"You {verb} call one of these functions:", *offered, "Write a call like this:", example])
    _add_text(turns[0], note, at_start=turns[0]["role"] == "user")


def write_calls(turns: list[Turn], form: CallFormat) -> None:
    for turn in turns:
        if calls := turn.pop("tool_calls", None):
            text = form.write([(call["function"]["name"], call["function"]["arguments"]) for call in calls])
            _add_text(turn, text, at_start=False)


def _add_text(turn: Turn, text: str, at_start: bool) -> None:
    content = turn["content"]
    if isinstance(content, list):
        content.insert(0 if at_start else len(content), {"type": "text", "text": text})
    else:
        turn["content"] = "\n\n".join(filter(None, (text, content) if at_start else (content, text)))
