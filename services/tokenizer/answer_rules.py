"""Decides, for a request, how its answer is parsed and which grammar constrains it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..common.errors import Diagnosis, RequestError
from ..common.settings.tokenizer import TokenizerSettings
from ..protocol import common_pb2, tokenizer_pb2
from ..protocol.grammar_pb2 import ThinkingBudget
from .grammars.checker import UncheckedGrammar
from .grammars.keywords import types_of
from .grammars.lark import Lark, literal
from .grammars.loosening import Leniency
from .grammars.simplifier import simplify
from .grammars.structured import FIELD, structured_grammar
from .loading.mistral import MistralTokenizer
from .loading.vocabulary import Vocabulary
from .messages.json_text import dump, load_object
from .messages.turns import allows_several_calls, text_of, tool_choice
from .parsing.answer_parser import markers_of
from .parsing.formats import FORMATS, CallFormat
from .parsing.formats.base import Function, Inexpressible
from .parsing.reasoning import GAP, REASONING_PARSERS

_PROMPT_END_TOKENS = 16  # Room for a marker and some whitespace, at a byte a token.
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


def check_parser_flags(settings: TokenizerSettings) -> None:
    if settings.enable_auto_tool_choice and not settings.tool_call_parser:
        raise Diagnosis(
            "--enable-auto-tool-choice needs --tool-call-parser",
            where="reading the flags",
            because="each family of models writes its tool calls in its own way",
            fix="add --tool-call-parser with hermes (also for Qwen), llama3_json, minimax_m2 or mistral",
        )


@dataclass(frozen=True)
class Plan:
    parsing: tokenizer_pb2.Parsing | None
    grammar: UncheckedGrammar | None
    starts_after: str  # The marker after which the grammar applies, if it does not apply from the first token.


class AnswerRules:
    def __init__(self, settings: TokenizerSettings, vocabulary: Vocabulary | MistralTokenizer) -> None:
        self._settings, self._vocabulary = settings, vocabulary
        self._reasoning = REASONING_PARSERS.get(settings.reasoning_parser or "")
        markers = markers_of(settings.tool_call_parser, settings.reasoning_parser)
        self.marker_ids = {marker: token for marker in markers if (token := vocabulary.find(marker)) is not None}

    def plan(self, request: tokenizer_pb2.EncodeRequest, prompt_ids: list[int]) -> Plan:
        is_thinking = self._thinking(request, prompt_ids)
        lark, parsing = Lark(self.marker_ids), tokenizer_pb2.Parsing()
        if request.input.messages and is_thinking is not False:
            parsing.reasoning_parser, parsing.is_thinking = self._settings.reasoning_parser or "", bool(is_thinking)
        match tool_choice(request.input.chat):
            case "required":
                field, start = "tools", self._forced_calls(lark, request.input.chat, parsing)
            case "auto":
                content = structured_grammar(lark, request.structured_output)
                field, start = (
                    FIELD if content else "tools",
                    self._free_calls(lark, request.input.chat, parsing, content),
                )
            case _:
                field, start = FIELD, structured_grammar(lark, request.structured_output)
        wanted = parsing if parsing.ByteSize() else None
        if not start:
            return Plan(wanted, None, "")
        starts_after = ""
        if self._reasoning and is_thinking:
            start, starts_after = f"{literal(GAP)} ({start})", self._reasoning.end
        elif self._reasoning and is_thinking is None:  # The model may not reason, so the grammar allows both.
            thought = f"{lark.marker(self._reasoning.start)} {lark.text_through(self._reasoning.end)} {literal(GAP)}"
            start = f"({thought})? ({start})"
        users_grammar = request.structured_output.grammar if field == FIELD else ""
        return Plan(
            wanted, UncheckedGrammar(lark.text(start), users_grammar, field, lark.fields, lark.leniencies), starts_after
        )

    def thinking_budget(
        self, request: tokenizer_pb2.EncodeRequest, prompt_ids: list[int], encode: Callable[[str], list[int]]
    ) -> ThinkingBudget:
        if not self._reasoning:
            raise RequestError("thinking_token_budget", "it needs a server that was started with --reasoning-parser")
        end, prompt = self._reasoning.end, request.input.prompt
        is_open = self._thinking(request, prompt_ids) or prompt.rfind(self._reasoning.start) > prompt.rfind(end)
        return ThinkingBudget(
            tokens=request.thinking_token_budget,
            markers=self._reasoning.markers(is_open),
            end_ids=[self.marker_ids[end]] if end in self.marker_ids else encode(end),
        )

    def _thinking(self, request: tokenizer_pb2.EncodeRequest, prompt_ids: list[int]) -> bool | None:
        if not self._reasoning:
            return False
        messages, end = request.input.messages, self._vocabulary.decode(prompt_ids[-_PROMPT_END_TOKENS:])
        if not messages:
            return self._reasoning.is_opened_by(end)
        return self._reasoning.state(end, text_of(messages[-1]) if request.input.chat.continue_final_message else "")

    def _forced_calls(self, lark: Lark, chat: common_pb2.ChatOptions, parsing: tokenizer_pb2.Parsing) -> str:
        functions = self._offer(chat, parsing, is_forced=True)
        plain = "arguments" if chat.tool_name else "list"
        parsing.call_format = self._settings.tool_call_parser or plain
        try:
            calls = FORMATS[parsing.call_format].grammar(lark, functions, not parsing.one_call)
        except Inexpressible:
            parsing.call_format, calls = plain, FORMATS[plain].grammar(lark, functions, not parsing.one_call)
        return f"{_opener(lark, FORMATS[parsing.call_format])} {calls}"

    def _free_calls(
        self, lark: Lark, chat: common_pb2.ChatOptions, parsing: tokenizer_pb2.Parsing, content: str
    ) -> str:
        """`content` is the grammar for an answer that calls nothing, if it has one."""
        if not (self._settings.enable_auto_tool_choice and self._settings.tool_call_parser):
            raise RequestError(
                "tool_choice",
                '"auto", the default with tools, needs a server that was started with --enable-auto-tool-choice and '
                '--tool-call-parser; "required", "none" and a named tool work without them',
            )
        parsing.call_format = self._settings.tool_call_parser
        form, functions = FORMATS[parsing.call_format], self._offer(chat, parsing, is_forced=False)
        if not content and not any(tool.strict for tool in chat.tools):
            return ""
        try:
            calls = lark.rule(form.grammar(lark, functions, not parsing.one_call))
        except Inexpressible as error:
            reason = (
                f"{parsing.call_format} writes arguments one by one, so a strict tool's schema must list them in "
                "properties, with no rule that ties them together"
            )
            raise RequestError(error.field, reason) from None
        if content:
            return f"{content} | {_opener(lark, form)} {calls}"
        if form.may_start_bare:  # So text must not start like a call.
            text = lark.text_without(form.opener, r"/\s*[^\s{](?s:.*)/")
            return f"{text} | {_opener(lark, form)} {calls}"
        return f"{lark.text_without(form.opener)} | {lark.text_through(form.opener)} {calls}"

    def _offer(
        self, chat: common_pb2.ChatOptions, parsing: tokenizer_pb2.Parsing, is_forced: bool
    ) -> Sequence[Function]:
        """Return the tools that may be called, and add them to `parsing`."""
        parsing.one_call, functions = not allows_several_calls(chat), []
        for index, tool in enumerate(chat.tools):
            if chat.tool_name in ("", tool.name):
                field, is_held = f"tools[{index}].parameters", is_forced or tool.strict
                schema = _arguments_schema(tool, field) if is_held else None
                functions.append(Function(tool.name, schema, field, Leniency.STRICT if tool.strict else Leniency.ALL))
                # A parser must see the schema that the grammar was written from.
                parameters = tool.parameters if schema is None else dump(schema)
                parsing.tools.add(name=tool.name, parameters=parameters, strict=is_held)
        return functions


def _arguments_schema(tool: common_pb2.Tool, field: str) -> dict[str, Any]:
    schema = simplify(load_object(field, tool.parameters) or _NO_ARGUMENTS)
    if "object" in types_of(schema):
        return schema
    if tool.strict:
        raise RequestError(field, 'its type must be "object"')
    return {}


def _opener(lark: Lark, form: CallFormat) -> str:
    return lark.marker(form.opener) + "?" * form.may_start_bare if form.opener else ""
