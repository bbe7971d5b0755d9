"""The tools of one request, some of which the conversation loads as it goes."""

from dataclasses import dataclass

import msgspec

from ....common.errors import RequestError, quoted
from ....protocol.common_pb2 import ChatOptions, Tool
from .names import Aliases


@dataclass
class _Entry:
    tool: Tool
    path: str  # Where it is in the client's body.
    schema_field: str  # The field there that holds its schema or grammar.
    is_loaded: bool
    is_removed: bool = False


class ToolSet:
    """Templates list tools at the start of the prompt, so a change to that list loses the whole prefix cache.

    A tool that is loaded later is therefore described where that happens, and stays out of the list.
    """

    def __init__(self) -> None:
        self._entries: dict[str, _Entry] = {}

    def __contains__(self, name: str) -> bool:
        return name in self._entries

    def declare(self, tool: Tool, path: str, schema_field: str, is_deferred: bool) -> None:
        """The model learns of a deferred tool only once `load` names it."""
        if tool.name in self._entries:
            raise RequestError(f"{path}.name", f"an earlier tool is also called {quoted(tool.name)}")
        tool.unlisted = is_deferred
        self._entries[tool.name] = _Entry(tool, path, schema_field, is_loaded=not is_deferred)

    def define(self, tool: Tool, path: str, schema_field: str) -> str:
        """Load a tool that a message defines, and return the text that tells the model of it."""
        known = self._entries.get(tool.name)
        if known is None or (known.tool.description, known.tool.parameters) != (tool.description, tool.parameters):
            tool.unlisted = known is None or known.tool.unlisted  # A listed tool's new form replaces the old one.
            self._entries[tool.name] = _Entry(tool, path, schema_field, is_loaded=False)
        return self.load(tool.name)

    def load(self, name: str) -> str:
        """Return the text that tells the model of the tool. Only the first has its definition."""
        if (entry := self._entries.get(name)) is None:
            return f"The tool {name} is not available."
        was_loaded, entry.is_loaded, entry.is_removed = entry.is_loaded, True, False
        if was_loaded:
            return f"The tool {name} is available."
        tool = entry.tool
        definition = {"name": name, "description": tool.description, "parameters": msgspec.Raw(tool.parameters or "{}")}
        return f"You can now call this tool: {msgspec.json.encode(definition).decode()}"

    def remove(self, name: str) -> str:
        """Return the text that tells the model of it."""
        if entry := self._entries.get(name):
            entry.is_removed = True
        return f"The tool {name} is no longer available."

    def write(self, chat: ChatOptions, aliases: Aliases, allowed: set[str] | None = None) -> None:
        """Call it once `chat` has its choice of tools. A removed tool stays listed, unless a call is forced."""
        is_forced = chat.tool_choice == "required" or bool(chat.tool_name)
        offered = [
            entry
            for name, entry in self._entries.items()
            if (entry.is_loaded or name == chat.tool_name)
            and not (entry.is_removed and (is_forced or entry.tool.unlisted))
            and (allowed is None or name in allowed)
        ]
        # Without a list, a template would not say how to write a call.
        lists_none = all(entry.tool.unlisted for entry in offered)
        for index, entry in enumerate(offered):
            entry.tool.unlisted &= entry.is_loaded and not lists_none
            chat.tools.append(entry.tool)
            own = f"tools[{index}]"
            aliases[own], aliases[f"{own}.name"] = entry.path, f"{entry.path}.name"
            aliases[f"{own}.parameters"] = aliases[f"{own}.input_grammar"] = f"{entry.path}.{entry.schema_field}"
