"""Renders a conversation in the first style that loses none of its texts."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TypeVar

from ....common.errors import RequestError
from .rewriting import Conversation, rewrite
from .style import Style
from .tool_text import ToolText
from .tracing import Twin, refusal

T = TypeVar("T")


def render_whole(
    conversation: Conversation,
    style: Style,
    text: ToolText,
    render: Callable[[Conversation], T],
    read: Callable[[T], str] = str,
) -> T:
    """`read` gives a prompt's text. If every style fails, the error says why the template's own style did."""
    twin, faults = Twin(conversation, text), list[RequestError]()
    for each in dict.fromkeys(_ever_plainer(style, bool(conversation.tools))):
        if fault := twin.fault(each, lambda marked: read(render(marked))):
            faults.append(fault)
            continue
        try:
            return render(rewrite(conversation, each, text))
        except Exception as error:  # A template is a program, and may raise anything.
            faults.append(refusal(error))
    raise faults[0]


def _ever_plainer(style: Style, has_tools: bool) -> Iterator[Style]:
    """Plainer styles to try next, since the probes cannot cover every mix of features or every tool schema."""
    yield style
    if has_tools:
        yield replace(style, tools_as_text=True)
    style = replace(
        style,
        developer_as_system=True,
        one_system_turn=True,
        late_system_as_user=True,
        needs_user_turn=True,
        starts_with_user=True,
        roles_alternate=True,
        no_empty_turns=True,
    )
    yield style
    yield (style := replace(style, calls_as_text=True, results_as_user=True, reasoning_as_part=False))
    yield replace(style, tools_as_text=True, system_in_user_turn=True)
