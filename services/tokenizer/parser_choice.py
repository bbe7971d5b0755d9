"""Chooses the tool parser and the reasoning parser from the flags, and from how the chat template writes an answer."""

import contextlib
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ..common.errors import Diagnosis, RequestError
from ..common.settings.tokenizer import TokenizerSettings
from ..protocol import common_pb2, inference_pb2, tokenizer_pb2
from .loading.mistral import MistralTokenizer
from .loading.vocabulary import Vocabulary
from .parsing.answer_parser import AnswerParser, Ending
from .parsing.formats import FORMATS
from .parsing.formats.base import Call
from .parsing.reasoning import REASONING_PARSERS
from .prompts.encoder import PromptEncoder

_AUTO = "auto"
# Each tool parser here works only together with its reasoning parser, since one reads the whole answer for both.
_CHANNELS = {"openai": "openai_gptoss", "muse_glimmer": "muse_glimmer"}
# The reasoning parser of a tool parser's family, where it has another name.
_PARTNERS = {"deepseek_v3": "deepseek_r1", "deepseek_v31": "deepseek_v3", "deepseek_v32": "deepseek_v3"}
# A plain list is also how Tokenyard writes the calls for a template that ignores them.
_NEVER_FOUND = ("arguments", "list", "xlam", "granite")

_QUESTION, _THOUGHT, _RESULT = "Is it cold there", "Let me see", "It is mild"
_CALL: Call = ("look_up", {"city": "Oslo", "days": 3})
_SCHEMA = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Where."},
        "days": {"type": "integer", "description": "How long."},
    },
    "required": ["city", "days"],
}
_TOOL = common_pb2.Tool(name=_CALL[0], description="Look it up.", parameters=json.dumps(_SCHEMA))


@dataclass(frozen=True)
class ParserChoice:
    settings: TokenizerSettings  # With the parsers' own names in place of `auto`.
    # With no flag for tools, this parser reads the answers to tool_choice "auto", and no others.
    default_tool_parser: str | None
    notices: list[str]


def choose_parsers(
    settings: TokenizerSettings, encoder: PromptEncoder, vocabulary: Vocabulary | MistralTokenizer
) -> ParserChoice:
    """A parser that no flag asks for changes no answer that could be had without it, except for gpt-oss."""
    template = _Template(lambda request: vocabulary.decode(encoder.encode(request)))
    tool, reasoning, notices = settings.tool_call_parser, settings.reasoning_parser, list[str]()
    picks_tool = tool == _AUTO or (not tool and settings.enable_auto_tool_choice)
    picks_reasoning = reasoning == _AUTO or (not reasoning and picks_tool)
    if picks_tool:
        tool = template.tool_parser
        if not tool and settings.enable_auto_tool_choice:
            raise Diagnosis(
                "--enable-auto-tool-choice needs --tool-call-parser",
                where="choosing the parsers",
                because="the chat template writes no tool calls, or none that a parser reads",
                fix="name the parser for the calls that the model writes, such as --tool-call-parser hermes",
            )
        notices.append(_picked("--tool-call-parser", tool, "calls"))
    if picks_reasoning:
        reasoning = template.reasoning_parser
        notices.append(_picked("--reasoning-parser", reasoning, "reasoning"))
    allows_auto = settings.enable_auto_tool_choice or (picks_tool and bool(tool))
    if paired := _channel_parser(tool, reasoning, template):
        if (tool, reasoning) != (paired, _CHANNELS[paired]):
            flags = f"--tool-call-parser {paired} and --reasoning-parser {_CHANNELS[paired]}"
            notices.append(f"Using {flags}, which work together, because the model answers in channels.")
        tool, reasoning, allows_auto = paired, _CHANNELS[paired], True
    default = template.tool_parser if not tool and template.tool_parser not in _CHANNELS else None
    if default:
        notices.append(
            f'Using the tool parser {default} for tool_choice "auto", as the chat template writes its calls.'
        )
    if default and not (reasoning or picks_reasoning) and (found := template.reasoning_parser):
        notices.append(f"Any reasoning stays in the content. To separate it, add --reasoning-parser {found}.")
    tool, reasoning = _in_vocabulary(tool, vocabulary), _in_vocabulary(reasoning, vocabulary)
    chosen = replace(settings, tool_call_parser=tool, reasoning_parser=reasoning, enable_auto_tool_choice=allows_auto)
    return ParserChoice(chosen, default, notices)


def _picked(flag: str, name: str | None, what: str) -> str:
    if name:
        return f"Using {flag} {name}, as the chat template writes its {what}."
    return f"Using no {flag}, because the chat template writes no {what} that a parser reads."


def _channel_parser(tool: str | None, reasoning: str | None, template: "_Template") -> str | None:
    """gpt-oss needs no flag, as in vLLM, because its answers are of no use without the parser."""
    if template.tool_parser == "openai":
        return "openai"
    return next((name for name, partner in _CHANNELS.items() if name == tool or partner == reasoning), None)


def _in_vocabulary(name: str | None, vocabulary: Vocabulary | MistralTokenizer) -> str | None:
    """Hy3's tags got a suffix after its preview, and vLLM's parser has one name for both."""
    return "hy_v3_opensource" if name == "hy_v3" and vocabulary.find("<think:opensource>") is not None else name


class _Template:
    """What a chat template shows of how its model answers."""

    def __init__(self, render: Callable[[inference_pb2.TokenizeRequest], str]) -> None:
        self._render = render

    @functools.cached_property
    def tool_parser(self) -> str | None:
        """Of the parsers that read the template's call back, one that would write it in the same way comes first."""
        prompt, whole = self._after_question([]), self._after_question(_round())
        answer = whole.removeprefix(prompt).partition(_RESULT)[0]
        if _CALL[0] not in answer:
            return None
        readers = [name for name in FORMATS if name not in _NEVER_FOUND and _reads_call(name, answer)]
        return next((name for name in readers if FORMATS[name].write([_CALL]) in answer), next(iter(readers), None))

    @functools.cached_property
    def reasoning_parser(self) -> str | None:
        tool = self.tool_parser or ""
        if tool in _CHANNELS:
            return _CHANNELS[tool]
        prompt, switched_on = self._after_question([]), self._after_question([], enable_thinking=True, thinking=True)
        shown = prompt + switched_on + self._after_question(_round(_THOUGHT), enable_thinking=True, thinking=True)
        for name in (_PARTNERS.get(tool, tool), *REASONING_PARSERS):
            if (reasoning := REASONING_PARSERS.get(name)) and (reasoning.is_opened_by(prompt) or not reasoning.always):
                is_shown = reasoning.start in shown or reasoning.end in shown
                if name not in _CHANNELS.values() and (is_shown or self._cuts(reasoning.start, reasoning.end)):
                    return name
        return None

    def _cuts(self, start: str, end: str) -> bool:
        """Whether it takes reasoning out of an earlier answer. Some templates show no more of it than that."""
        answer = {"role": "assistant", "content": f"{start}{_THOUGHT}{end}{_RESULT}"}
        text = self._after_question([answer, {"role": "user", "content": "Thanks"}])
        return _RESULT in text and _THOUGHT not in text

    def _after_question(self, messages: list[dict[str, Any]], **variables: bool) -> str:
        """The prompt after its first message. It is empty if the template refuses the chat."""
        chat = common_pb2.ChatOptions(tools=[_TOOL], chat_template_kwargs=json.dumps(variables))
        turns = [common_pb2.Message(**each) for each in ({"role": "user", "content": _QUESTION}, *messages)]
        with contextlib.suppress(RequestError):
            return self._render(inference_pb2.TokenizeRequest(messages=turns, chat=chat)).rpartition(_QUESTION)[2]
        return ""


def _round(reasoning: str = "") -> list[dict[str, Any]]:
    call = {"id": "call00001", "name": _CALL[0], "arguments": json.dumps(_CALL[1])}
    return [
        {"role": "assistant", "reasoning": reasoning, "tool_calls": [call]},
        {"role": "tool", "content": _RESULT, "tool_call_id": call["id"]},
    ]


def _reads_call(name: str, answer: str) -> bool:
    parser = AnswerParser(tokenizer_pb2.Parsing(tools=[_TOOL], call_format=name), 0)
    _, parsed = parser.push(answer, Ending.STOP_TOKEN)
    if not (parsed and parsed.ends_with_calls and (FORMATS[name].bare_starts or FORMATS[name].opener in answer)):
        return False
    return [(call.name, json.loads(call.arguments)) for call in parsed.tool_calls] == [_CALL]
