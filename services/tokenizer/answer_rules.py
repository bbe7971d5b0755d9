"""Decides, for a request, how its answer is parsed and which grammar constrains it."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..common.errors import RequestError
from ..common.settings.tokenizer import TokenizerSettings
from ..protocol import common_pb2, tokenizer_pb2
from ..protocol.grammar_pb2 import ThinkingBudget
from .grammars.checker import UncheckedGrammar
from .grammars.keywords import types_of
from .grammars.lark import INPUT_GRAMMAR, Lark
from .grammars.loosening import Leniency
from .grammars.simplifier import simplify
from .grammars.structured import FIELD, structured_grammar
from .loading.mistral import MistralTokenizer
from .loading.vocabulary import Vocabulary
from .messages.json_text import dump, load_object
from .messages.turns import allows_several_calls, text_of, tool_choice
from .parsing.answer_parser import markers_of
from .parsing.formats import FORMATS
from .parsing.formats.base import Function, Inexpressible
from .parsing.reasoning import REASONING_PARSERS

_PROMPT_END_TOKENS = 32  # Room for a marker and some whitespace, at a byte a token.
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}


@dataclass(frozen=True)
class Plan:
    parsing: tokenizer_pb2.Parsing | None
    grammar: UncheckedGrammar | None
    starts_after: str  # The marker after which the grammar applies, if it does not apply from the first token.


class AnswerRules:
    def __init__(
        self,
        settings: TokenizerSettings,
        vocabulary: Vocabulary | MistralTokenizer,
        default_tool_parser: str | None = None,
    ) -> None:
        """`default_tool_parser` is for tool_choice "auto", if the settings name no parser."""
        self._settings, self._vocabulary = settings, vocabulary
        self._reasoning = REASONING_PARSERS.get(settings.reasoning_parser or "")
        self._free_format = settings.tool_call_parser if settings.enable_auto_tool_choice else default_tool_parser
        markers = markers_of(settings.tool_call_parser or default_tool_parser, settings.reasoning_parser)
        self.marker_ids = {marker: token for marker in markers if (token := vocabulary.find(marker)) is not None}
        if default_tool_parser:  # No grammar's text matches a marker's token, and no flag has asked for that.
            kept = {*vocabulary.special_ids, *map(vocabulary.find, markers_of(None, settings.reasoning_parser))}
            self.marker_ids = {marker: token for marker, token in self.marker_ids.items() if token in kept}

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end an answer in its format, whether or not the model's config lists them."""
        form = FORMATS.get(self._settings.tool_call_parser or "")
        return [self.marker_ids[stop] for stop in (form.stops if form else ()) if stop in self.marker_ids]

    def plan(self, request: tokenizer_pb2.EncodeRequest, prompt_ids: list[int]) -> Plan:
        reasoning, is_thinking, chat = self._reasoning, self._thinking(request, prompt_ids), request.input.chat
        lark, parsing = Lark(self.marker_ids), tokenizer_pb2.Parsing()
        if request.input.messages and reasoning and (is_thinking is not False or reasoning.reads_every_answer):
            parsing.reasoning_parser, parsing.is_thinking = self._settings.reasoning_parser or "", bool(is_thinking)

        def as_content(text: str) -> str:
            return reasoning.content_grammar(lark, text, is_thinking) if reasoning and text else text

        if (choice := tool_choice(chat)) == "required":
            field, start = "tools", self._forced_calls(lark, chat, parsing, as_content)
        else:
            start = as_content(structured_grammar(lark, request.structured_output))
            field = FIELD if start else "tools"
            if choice == "auto":
                start = self._free_calls(lark, chat, parsing, start)
        if parsing.call_format:
            parsing.earlier_calls = sum(len(message.tool_calls) for message in request.input.messages)
        wanted = parsing if parsing.ByteSize() else None
        if not start:
            return Plan(wanted, None, "")
        start, starts_after = reasoning.grammar(lark, start, is_thinking) if reasoning else (start, "")
        users_grammar = request.structured_output.grammar if field == FIELD else ""
        return Plan(
            wanted, UncheckedGrammar(lark.text(start), users_grammar, field, lark.fields, lark.leniencies), starts_after
        )

    def thinking_budget(
        self, request: tokenizer_pb2.EncodeRequest, prompt_ids: list[int], encode: Callable[[str], list[int]]
    ) -> ThinkingBudget:
        if not self._reasoning:
            raise RequestError("thinking_token_budget", "it needs a server that was started with --reasoning-parser")
        prompt, end = request.input.prompt, self._reasoning.forced_end(tool_choice(request.input.chat) != "none")
        is_left_open = prompt.rfind(self._reasoning.start) > prompt.rfind(self._reasoning.end)
        return ThinkingBudget(
            tokens=request.thinking_token_budget,
            markers=self._reasoning.markers(self._thinking(request, prompt_ids) or is_left_open),
            end_ids=[self.marker_ids[end]] if end in self.marker_ids else encode(end),
        )

    def _thinking(self, request: tokenizer_pb2.EncodeRequest, prompt_ids: list[int]) -> bool | None:
        if not self._reasoning:
            return False
        messages, end = request.input.messages, self._vocabulary.decode(prompt_ids[-_PROMPT_END_TOKENS:])
        if not messages:
            return self._reasoning.is_opened_by(end)
        return self._reasoning.state(end, text_of(messages[-1]) if request.input.chat.continue_final_message else "")

    def _forced_calls(
        self, lark: Lark, chat: common_pb2.ChatOptions, parsing: tokenizer_pb2.Parsing, as_content: Callable[[str], str]
    ) -> str:
        """Without the model's own format, the calls are plain JSON in the place of content."""
        functions = self._offer(chat, parsing, is_forced=True)

        def calls_in(name: str) -> str:
            parsing.call_format, form = name, FORMATS[name]
            return form.only_calls(lark, form.grammar(lark, functions, not parsing.one_call))

        if self._settings.tool_call_parser:
            with contextlib.suppress(Inexpressible):
                return calls_in(self._settings.tool_call_parser)
        return as_content(calls_in("arguments" if chat.tool_name else "list"))

    def _free_calls(
        self, lark: Lark, chat: common_pb2.ChatOptions, parsing: tokenizer_pb2.Parsing, content: str
    ) -> str:
        """`content` is the grammar for an answer that calls nothing, if it has one."""
        if not self._free_format:
            raise RequestError(
                "tool_choice",
                '"auto", the default with tools, needs a server that was started with --enable-auto-tool-choice and '
                '--tool-call-parser; "required", "none" and a named tool work without them',
            )
        parsing.call_format = self._free_format
        form, functions = FORMATS[parsing.call_format], self._offer(chat, parsing, is_forced=False)
        if not content and not any(tool.strict for tool in chat.tools):
            return ""
        try:
            calls = lark.rule(form.grammar(lark, functions, not parsing.one_call))
        except Inexpressible as error:
            reason = f"{parsing.call_format} writes arguments one by one, so a strict tool's schema {error.rule}"
            raise RequestError(error.field, reason) from None
        return f"{content} | {form.only_calls(lark, calls)}" if content else form.text_or_calls(lark, calls)

    def _offer(
        self, chat: common_pb2.ChatOptions, parsing: tokenizer_pb2.Parsing, is_forced: bool
    ) -> Sequence[Function]:
        """Return the tools that may be called, and add them to `parsing`."""
        parsing.one_call, functions = not allows_several_calls(chat), []
        for index, tool in enumerate(chat.tools):
            if chat.tool_name in ("", tool.name):
                field, is_held = f"tools[{index}].parameters", is_forced or tool.strict
                schema = _arguments_schema(tool, field) if is_held else None
                if tool.input_grammar:
                    text = {"type": "string", INPUT_GRAMMAR: [tool.input_grammar, f"tools[{index}].input_grammar"]}
                    schema = _NO_ARGUMENTS | {"properties": {"input": text}, "required": ["input"]}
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
