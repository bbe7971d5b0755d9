"""The unit in which an answer is streamed, whichever API carries it."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ...protocol.common_pb2 import ToolCall
from ...protocol.inference_pb2 import TokenLogprobs


@dataclass(slots=True)
class Delta:
    """What an answer has gained. A worker gives the tokens and logprobs, and a tokenizer adds the rest."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprobs] = field(default_factory=list)
    text: str = ""
    finish_reason: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] | None = None  # One call may be spread over several entries.

    def extend(self, later: "Delta") -> None:
        self.token_ids += later.token_ids
        self.logprobs += later.logprobs
        self.text += later.text
        self.finish_reason = later.finish_reason
        if later.reasoning:
            self.reasoning += later.reasoning
        if later.tool_calls:
            self.tool_calls = self.tool_calls or []
            self.tool_calls += later.tool_calls


def join_calls(entries: Iterable[ToolCall] | None) -> list[ToolCall]:
    """Merge the entries of each tool call into one."""
    calls: dict[int, list[ToolCall]] = {}
    for entry in entries or ():
        calls.setdefault(entry.index, []).append(entry)
    return [
        ToolCall(index=index, id=own[0].id, name=own[0].name, arguments="".join(entry.arguments for entry in own))
        for index, own in calls.items()
    ]
