"""A conversation and its tools, as the plain data that chat templates take."""

import re
from collections.abc import Sequence
from typing import Any

from ..common.errors import RequestError, quoted
from ..protocol import common_pb2
from .json_text import load_object

Turn = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLE_OF_FIELD = {"tool_calls": "assistant", "reasoning": "assistant", "tool_call_id": "tool"}
# Wider than OpenAI's rule, since MCP's names have dots and slashes. Every format can write these.
_TOOL_NAME = re.compile(r"[\w.:/@#+-]+( [\w.:/@#+-]+)*")


def text_of(message: common_pb2.Message) -> str:
    return "\n".join(part.text for part in message.parts if part.HasField("text")) if message.parts else message.content


def read_turns(messages: Sequence[common_pb2.Message], knows_developer: bool) -> list[Turn]:
    """What a message lacks is left out, or is empty: a template would write None as a word."""
    turns = []
    for index, message in enumerate(messages):
        path = f"messages[{index}]"
        _check(message, path)
        # OpenAI's newer name for the system role, which few templates know.
        role = "system" if message.role == "developer" and not knows_developer else message.role
        turn: Turn = {"role": role, "content": text_of(message)}
        if message.HasField("name"):
            turn["name"] = message.name
        if message.tool_call_id:
            turn["tool_call_id"] = message.tool_call_id
        if message.reasoning:
            turn["reasoning_content"] = turn["reasoning"] = message.reasoning
        if message.tool_calls:
            turn["tool_calls"] = [
                _read_call(call, f"{path}.tool_calls[{n}]") for n, call in enumerate(message.tool_calls)
            ]
        turns.append(turn)
    return turns


def read_tools(tools: Sequence[common_pb2.Tool]) -> list[dict[str, Any]]:
    """In OpenAI's form."""
    read = []
    for index, tool in enumerate(tools):
        if not _TOOL_NAME.fullmatch(tool.name):
            reason = f"it must be words of letters, digits and _-.:/@#+, not {quoted(tool.name)}"
            raise RequestError(f"tools[{index}].name", reason)
        parameters = load_object(f"tools[{index}].parameters", tool.parameters)
        function = {
            "name": tool.name,
            **({"description": tool.description} if tool.HasField("description") else {}),
            "parameters": parameters or {"type": "object", "properties": {}},
        }
        read.append({"type": "function", "function": function})
    return read


def tool_choice(chat: common_pb2.ChatOptions) -> str:
    """One of none, auto and required. A named tool is required."""
    if not chat.tools:
        return "none"
    return "required" if chat.tool_name else chat.tool_choice or "auto"


def allows_several_calls(chat: common_pb2.ChatOptions) -> bool:
    return not chat.tool_name and (chat.parallel_tool_calls or not chat.HasField("parallel_tool_calls"))


def _check(message: common_pb2.Message, path: str) -> None:
    if message.role not in _ROLES:
        raise RequestError(f"{path}.role", f"it must be one of {', '.join(_ROLES)}, not {quoted(message.role)}")
    if message.parts and message.content:
        raise RequestError(f"{path}.content", "give it or parts, not both")
    for field, role in _ROLE_OF_FIELD.items():
        if getattr(message, field) and message.role != role:
            raise RequestError(f"{path}.{field}", f"only a message whose role is {role} can have it")


def _read_call(call: common_pb2.ToolCall, path: str) -> dict[str, Any]:
    function = {"name": call.name, "arguments": load_object(f"{path}.arguments", call.arguments)}
    return {"id": call.id, "type": "function", "function": function}
