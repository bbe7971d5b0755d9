"""Builds a chat's messages from a dialect that lists a turn's reasoning, text and calls one by one."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from google.protobuf.internal.containers import RepeatedCompositeFieldContainer

from ....protocol.common_pb2 import Message, ToolCall
from .names import Aliases


class Part(NamedTuple):
    kind: Literal["text", "image_url"]
    value: str


@dataclass
class Turn:
    role: str
    path: str  # Where it starts in the client's body.
    parts: list[Part] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    call_id: str = ""

    @property
    def has_text(self) -> bool:
        return any(part.value for part in self.parts)


class Conversation:
    """The messages are those that a chat request with the same turns has, so both get the same prompt."""

    def __init__(self) -> None:
        self.turns: list[Turn] = []

    def add(self, role: str, parts: list[Part], path: str) -> None:
        if role == "assistant":
            self._assistants_turn(path).parts += parts
        else:
            self.turns.append(Turn(role, path, parts))

    def add_reasoning(self, text: str, path: str) -> None:
        if text:
            self._assistants_turn(path).thoughts.append(text)

    def add_call(self, call_id: str, name: str, arguments: str, path: str) -> None:
        calls = self._assistants_turn(path).calls
        calls.append(ToolCall(index=len(calls), id=call_id, name=name, arguments=arguments))

    def add_result(self, call_id: str, parts: list[Part], path: str) -> None:
        self.turns.append(Turn("tool", path, parts, call_id=call_id))

    def write(self, messages: RepeatedCompositeFieldContainer[Message], aliases: Aliases) -> None:
        for index, turn in enumerate(self._with_images_after_results()):
            aliases[f"messages[{index}]"] = turn.path
            message = messages.add(
                role=turn.role, reasoning="\n".join(turn.thoughts), tool_calls=turn.calls, tool_call_id=turn.call_id
            )
            if all(part.kind == "text" for part in turn.parts):
                message.content = "\n".join(part.value for part in turn.parts)
            else:
                for kind, value in turn.parts:
                    setattr(message.parts.add(), kind, value)

    def _assistants_turn(self, path: str) -> Turn:
        """Reasoning, text and calls that follow each other are one turn."""
        if not self.turns or self.turns[-1].role != "assistant":
            self.turns.append(Turn("assistant", path))
        return self.turns[-1]

    def _with_images_after_results(self) -> Iterator[Turn]:
        """Few templates write images in a tool's result. So they go into a user's turn, after the round's results."""
        for are_results, turns in itertools.groupby(self.turns, lambda turn: turn.role == "tool"):
            if not are_results:
                yield from turns
                continue
            shown = Turn("user", "")
            for result in turns:
                if images := [part for part in result.parts if part.kind != "text"]:
                    shown.path = shown.path or result.path
                    shown.parts += images
                yield replace(result, parts=[part for part in result.parts if part.kind == "text"])
            if shown.parts:
                yield shown
