"""Finds a template's style by rendering small conversations, each with one feature more than those before it."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...messages.turns import Turn
from .rewriting import Conversation, rewrite
from .style import Style
from .tool_text import ToolText
from .tracing import Twin

_SYSTEM, _USER, _ASSISTANT = ({"role": role, "content": "Hi."} for role in ("system", "user", "assistant"))
_THOUGHT = "I should look."
_TOOL = {"type": "function", "function": {"name": "look_up", "description": "Look it up."}}
_BARE_TOOL = {"type": "function", "function": {"name": "look_up"}}
_AS_DATA = re.compile(r"""['"]thinking['"]""")  # A template that does not know the part may print it whole.


def _asking(*numbers: int, content: str = "") -> Turn:
    function = {"name": "look_up", "arguments": {}}
    calls = [{"id": f"call_number_{number}", "type": "function", "function": function} for number in numbers]
    return {"role": "assistant", "content": content, "tool_calls": calls}


def _result(number: int) -> Turn:
    return {"role": "tool", "content": "Found.", "tool_call_id": f"call_number_{number}"}


def find_style(render: Callable[[Conversation], str]) -> Style:
    prober = _Prober(render)
    prober.probe_roles()
    prober.probe_order()
    prober.probe_tools()
    prober.probe_calls()
    prober.probe_odd_rounds()
    prober.probe_call_details()
    prober.probe_reasoning()
    prober.probe_system_after_result()
    return prober.style


class _Prober:
    def __init__(self, render: Callable[[Conversation], str]) -> None:
        self.style, self._render = Style(), render

    def probe_roles(self) -> None:
        self._settle([_USER], self._parts("user"))
        self._settle([_USER, _ASSISTANT, _USER], self._parts("assistant"))
        self._settle([_SYSTEM, _USER], self._parts("system"), "system_in_user_turn")
        if self._writes_any_role_alike("developer"):
            self.style = replace(self.style, developer_as_system=True)
        self._settle([_SYSTEM | {"role": "developer"}, _USER], "developer_as_system")

    def probe_order(self) -> None:
        self._settle([_USER, _USER, _ASSISTANT, _ASSISTANT, _USER], "roles_alternate")
        self._settle([_SYSTEM, _SYSTEM, _USER], "one_system_turn")
        self._settle([_SYSTEM, _USER, _ASSISTANT, _SYSTEM, _USER], "late_system_as_user")
        self._settle([_SYSTEM], "needs_user_turn")
        self._settle([_SYSTEM, _ASSISTANT, _USER], "starts_with_user")
        self._settle([_USER, _ASSISTANT | {"content": ""}, _USER], "no_empty_turns")

    def probe_tools(self) -> None:
        self._settle([_USER], "tools_in_system_turn", "tools_as_text", tools=[_TOOL])
        self._settle([_USER], "tools_need_description", tools=[_BARE_TOOL])

    def probe_calls(self) -> None:
        needs = ["arguments_as_text", "mistral_ids", "results_need_name", "null_content_with_calls"]
        mixes = [" ".join(need for bit, need in enumerate(needs) if mix >> bit & 1) for mix in range(1 << len(needs))]
        own_forms: list[str | dict[str, Any]] = [
            *sorted(mixes[1:], key=lambda mix: mix.count(" ")),
            self._parts("tool"),
        ]
        texts = ("results_as_user", "calls_as_text", "calls_as_text results_as_user")
        self._settle_round([_asking(1), _result(1)], *own_forms, *texts)
        self._settle_round([_asking(1, 2), _result(1), _result(2)], "one_call_a_turn")
        self._settle_round([_asking(1, content="Wait."), _result(1)], "text_before_calls", "plain_if_text_beside_calls")

    def probe_odd_rounds(self) -> None:
        self._settle_round([_ASSISTANT, _result(1)], "plain_if_no_call")
        self._settle_round([_asking(1, 2), _result(1)], "plain_if_unanswered")
        self._settle([_USER, _asking(1), _result(1), _USER], "plain_if_user_follows", tools=[_TOOL])

    def probe_call_details(self) -> None:
        """No text is lost in these cases, but the prompt would mislead the model."""
        prompt = self._prompt([_USER, _asking(1, content="Wait."), _result(1)], self.style)
        self.style = replace(self.style, kimi_ids="<|tool_call_begin|>call_number_1" in prompt)
        if prompt.find("Wait.") > prompt.find("Found.") >= 0:  # Gemma 4's then ends the model's turn, and starts none.
            self.style = replace(self.style, text_before_calls=True)

    def probe_reasoning(self) -> None:
        """Templates that drop earlier reasoning still keep that which led to the calls in hand."""
        asking = _asking(1, content="Wait.") | dict.fromkeys(("reasoning", "reasoning_content"), "Musing.")
        own = self.style
        for style in (own, replace(own, reasoning_beside_calls=True), replace(own, reasoning_as_part=True)):
            prompt = self._prompt([_USER, asking, _result(1)], style)
            if "Musing." in prompt and "Wait." in prompt and not _AS_DATA.search(prompt):
                self.style = style
                return

    def _prompt(self, turns: list[Turn], style: Style) -> str:
        with contextlib.suppress(Exception):  # A template is a program, and may raise anything.
            return self._render(rewrite(Conversation(turns, [_TOOL]), style, ToolText()))
        return ""

    def probe_system_after_result(self) -> None:
        """Qwen's templates drop the reasoning of every turn before the last user's, which loses their prefix cache."""

        def keeps_reasoning(*more: Turn) -> bool:
            turns = [_USER, _asking(1) | dict.fromkeys(("reasoning", "reasoning_content"), _THOUGHT), _result(1), *more]
            return _THOUGHT in self._render(rewrite(Conversation(turns, [_TOOL]), self.style, ToolText()))

        with contextlib.suppress(Exception):  # A template is a program, and may raise anything.
            if self.style.late_system_as_user and keeps_reasoning() and not keeps_reasoning(_SYSTEM):
                self.style = replace(self.style, late_system_in_result=True)

    def _parts(self, role: str) -> dict[str, Any]:
        return {"roles_with_parts": self.style.roles_with_parts | {role}}

    def _settle_round(self, turns: list[Turn], *remedies: str | dict[str, Any]) -> None:
        """A template may treat the last round apart from earlier ones, so there is one of each."""
        self._settle([_USER, *turns, _ASSISTANT, _USER, *turns], *remedies, tools=[_TOOL])

    def _settle(
        self, turns: list[Turn], *remedies: str | dict[str, Any], tools: list[dict[str, Any]] | None = None
    ) -> None:
        """If the template fails on this chat, adopt the first remedy that works. A string lists `Style` switches."""
        twin = Twin(Conversation(turns, tools or []), ToolText())
        for remedy in ("", *remedies):
            changes: dict[str, Any] = dict.fromkeys(remedy.split(), True) if isinstance(remedy, str) else remedy
            if twin.fault(style := replace(self.style, **changes), self._render) is None:
                self.style = style
                return

    def _writes_any_role_alike(self, role: str) -> bool:
        """A template that prints any role would print this one too, though its model may never have seen it."""

        def render(name: str) -> str:
            conversation = Conversation([_SYSTEM | {"role": name}, _USER], [])
            return self._render(rewrite(conversation, self.style, ToolText())).lower()

        with contextlib.suppress(Exception):  # A template is a program, and may raise anything.
            return render("stranger").replace("stranger", role) == render(role)
        return False
