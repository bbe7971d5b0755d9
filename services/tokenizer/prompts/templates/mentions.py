"""Many templates cut an assistant's text at its last </think>. This protects a text that only mentions the tag."""

import re
import secrets
from collections.abc import Callable

from ...messages.turns import Turn
from .content import Content

# The reasoning comes first. Its opening tag may have been in the prompt, and then a quoted closing one is a mention.
# An atomic group, since Python before 3.11.5 overshoots in a possessive repeat that holds a negative lookahead.
_REASONING = re.compile(r"\s*<think>.*?</think>|(?>.*?(?=</?think>))(?<![ `'\"(])</think>", re.DOTALL)
_TAG_END = "think>"
_DISGUISE = secrets.token_hex(16)


def render_with_mentions(turns: list[Turn], render: Callable[[list[Turn]], str]) -> str:
    disguised = [turn | {"content": _disguise(turn["content"])} if _may_mention(turn) else turn for turn in turns]
    return render(disguised).replace(_DISGUISE, _TAG_END)


def _may_mention(turn: Turn) -> bool:
    return turn["role"] == "assistant" and bool(turn["content"])


def _disguise(content: Content) -> Content:
    if not isinstance(content, str):
        return [part | {"text": _disguise(part["text"])} if "text" in part else part for part in content]
    if f"</{_TAG_END}" not in content:
        return content
    end = reasoning.end() if (reasoning := _REASONING.match(content)) else 0
    return content[:end] + content[end:].replace(_TAG_END, _DISGUISE)
