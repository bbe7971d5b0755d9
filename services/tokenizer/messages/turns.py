"""A conversation and its tools, as the plain data that chat templates take."""

import contextlib
import itertools
import re
from collections.abc import Sequence
from typing import Any

from ...common.errors import RequestError, quoted
from ...protocol import common_pb2
from .json_text import load, load_object

Turn = dict[str, Any]

_ROLE = re.compile(r"\w[\w .-]{0,63}")
_UNPARSED = "unparsed_arguments"
# Wider than OpenAI's rule, since MCP's names have dots and slashes. Every format can write these.
_TOOL_NAME = re.compile(r"[\w.:/@#+-]+( [\w.:/@#+-]+)*")


def text_of(message: common_pb2.Message) -> str:
    return "\n".join(part.text for part in message.parts if part.HasField("text")) if message.parts else message.content


def prompt_order(messages: Sequence[common_pb2.Message]) -> list[int]:
    """The messages' indexes, with tool results in the order of their calls, since most templates write no call ids."""
    order: list[int] = []
    for are_results, group in itertools.groupby(range(len(messages)), lambda index: messages[index].role == "tool"):
        run = list(group)
        calls = messages[order[-1]].tool_calls if are_results and order else ()
        places = {call.id: place for place, call in enumerate(calls)}
        if len(places) == len(calls) and all(messages[index].tool_call_id in places for index in run):
            run.sort(key=lambda index: places[messages[index].tool_call_id])
        order += run
    return order


def read_turns(messages: Sequence[common_pb2.Message]) -> list[Turn]:
    """The turns, in `prompt_order`. A missing field is left out or empty, because a template would print None."""
    turns = []
    for index in prompt_order(messages):
        _check(message := messages[index], f"messages[{index}]")
        role = "tool" if message.role == "function" else message.role  # OpenAI's older name for it.
        turn: Turn = {"role": role, "content": text_of(message)}
        if message.HasField("name"):
            turn["name"] = message.name
        if message.tool_call_id and role == "tool":
            turn["tool_call_id"] = message.tool_call_id
        if message.reasoning:
            turn["reasoning_content"] = turn["reasoning"] = message.reasoning
        if message.tool_calls:
            turn["tool_calls"] = [_read_call(call, f"call_{index}_{n}") for n, call in enumerate(message.tool_calls)]
        turns.append(turn)
    return turns


def read_tools(tools: Sequence[common_pb2.Tool]) -> list[dict[str, Any]]:
    """Return the tools that the prompt lists, in OpenAI's form."""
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
        if not tool.unlisted:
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
    """As in vLLM, a role may be any that the template writes."""
    if not _ROLE.fullmatch(message.role):
        reason = f"it must be a word such as system, developer, user, assistant or tool, not {quoted(message.role)}"
        raise RequestError(f"{path}.role", reason)
    if message.parts and message.content:
        raise RequestError(f"{path}.content", "give it or parts, not both")
    for field in ("tool_calls", "reasoning"):
        if getattr(message, field) and message.role != "assistant":
            raise RequestError(f"{path}.{field}", "only a message whose role is assistant can have it")


def _read_call(call: common_pb2.ToolCall, default_id: str) -> dict[str, Any]:
    function = {"name": call.name, "arguments": _read_arguments(call.arguments)}
    return {"id": call.id or default_id, "type": "function", "function": function}


def _read_arguments(text: str) -> dict[str, Any]:
    """Templates need an object. Arguments that were cut short are wrapped in one, so that the chat can go on."""
    with contextlib.suppress(ValueError, RequestError):
        value = load(text.strip() or "null")
        return {} if value is None else load_object("arguments", value if isinstance(value, str) else text)
    return {_UNPARSED: text}
