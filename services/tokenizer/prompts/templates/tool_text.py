"""Tools, calls and results as plain text, for a chat template that has no form of its own for them."""

from dataclasses import dataclass
from typing import Any

from ...messages.json_text import dump
from ...parsing.formats import FORMATS
from .content import Content, join


@dataclass(frozen=True)
class ToolText:
    parser: str | None = None  # Calls are written in the format that this parser reads.
    choice: str = "auto"  # Or none, or required.
    only: str = ""  # The one tool that must be called.

    def is_offered(self, tool: dict[str, Any]) -> bool:
        return self.choice != "none" and self.only in ("", tool["function"]["name"])

    def offer(self, tools: list[dict[str, Any]]) -> str:
        if not (offered := [dump(tool["function"]) for tool in tools if self.is_offered(tool)]):
            return ""
        form = FORMATS[self.parser or ("arguments" if self.only else "list")]
        example = form.write([(self.only or "NAME", {"KEY": "VALUE"})])
        verb = "can" if self.choice == "auto" else "must"
        return "\n".join([f"You {verb} call one of these functions:", *offered, "Write a call like this:", example])

    def calls(self, calls: list[dict[str, Any]]) -> str:
        functions = (call["function"] for call in calls)
        return FORMATS[self.parser or "list"].write([(each["name"], each["arguments"]) for each in functions])

    def result(self, content: Content) -> Content:
        return join("<tool_response>", content, "</tool_response>", gap="\n")
