"""Finds what a template would leave out of a conversation, by rendering a copy that has a marker for each text.

Searching for the texts themselves would fail: a template may trim or escape them, and a short one matches anywhere.
"""

import re
from collections.abc import Callable
from typing import Any

from ....common.errors import RequestError, brief, quoted
from ...messages.turns import Turn
from .content import Content
from .rewriting import Conversation, rewrite
from .style import Style
from .tool_text import ToolText

_MARK = re.compile(r"zq(\d+)qz")
# What Jinja makes of a list of parts, or of arguments, where the template expects a string.
_AS_PYTHON_PRINTS = re.compile(r"'(text|key)': 'zq\d+qz")


class Twin:
    def __init__(self, conversation: Conversation, text: ToolText) -> None:
        self._text = text
        self._lost: list[RequestError] = []  # For each mark, what to say if it is left out.
        turns = [self._turn(turn, f"messages[{index}]") for index, turn in enumerate(conversation.turns)]
        tools = [self._tool(tool, f"tools[{index}]") for index, tool in enumerate(conversation.tools)]
        self._conversation = Conversation(turns, tools)

    def fault(self, style: Style, render: Callable[[Conversation], str]) -> RequestError | None:
        """None if the template writes every text of a conversation like this, in this style."""
        try:
            prompt = render(rewrite(self._conversation, style, self._text))
        except Exception as error:  # A template is a program, and may raise anything.
            return refusal(error)
        if missing := set(range(len(self._lost))) - set(map(int, _MARK.findall(prompt))):
            return self._lost[min(missing)]
        if _AS_PYTHON_PRINTS.search(prompt):
            return RequestError("messages", "the model's chat template would write their parts as a Python list")
        return None

    def _mark(self, field: str, what: str) -> str:
        self._lost.append(RequestError(field, f"the model's chat template would leave {what} out of the prompt"))
        return f"zq{len(self._lost) - 1}qz"

    def _turn(self, turn: Turn, field: str) -> Turn:
        what = f"this message, whose role is {quoted(turn['role'])},"
        twin = turn | {"content": self._content(turn["content"], field, what)}
        if "reasoning" in turn:  # Templates drop earlier turns' reasoning on purpose, to match training.
            twin["reasoning"] = twin["reasoning_content"] = "Hm."
        if "tool_calls" in turn:
            twin["tool_calls"] = [
                call | {"function": call["function"] | {"arguments": {"key": self._mark(field, "its calls")}}}
                for call in turn["tool_calls"]
            ]
        return twin

    def _content(self, content: Content, field: str, what: str) -> Content:
        if isinstance(content, str):
            return self._mark(field, what) if content.strip() else content
        return [
            part | {"text": self._content(part["text"], field, what)} if "text" in part else part for part in content
        ]

    def _tool(self, tool: dict[str, Any], field: str) -> dict[str, Any]:
        """Templates differ in how much of a schema they write, so only a parameter's name is looked for."""
        function = tool["function"] | {"parameters": {"type": "object", "properties": {}}}
        if self._text.is_offered(tool):
            parameter = {self._mark(field, "this tool"): {"type": "string", "description": "Any."}}
            function["parameters"] = {"type": "object", "properties": parameter, "required": list(parameter)}
            if _has_only_inner_properties(tool["function"].get("parameters") or {}):
                function["parameters"] = {"type": "object", "properties": {}, "anyOf": [function["parameters"]]}
            if function.get("description"):
                function["description"] = self._mark(field, "this tool's description")
        return tool | {"function": function}


def _has_only_inner_properties(schema: dict[str, Any]) -> bool:
    """pydantic writes a recursive model like this, and zod a union."""
    return not schema.get("properties") and bool(schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"})


def refusal(error: Exception) -> RequestError:
    return RequestError("messages", f"the model's chat template refused them: {brief(error)}")
