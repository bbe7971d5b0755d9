"""Translates Anthropic's request bodies into the messages that a gRPC client would send."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from msgspec.json import encode

from ....common.errors import RequestError, quoted
from ....protocol.common_pb2 import ChatOptions, Tool
from ....protocol.inference_pb2 import GenerateRequest, TokenizeRequest
from ..reading.declaration import read
from ..reading.ignored import IgnoredFields
from ..translation.conversation import Conversation, Part
from ..translation.names import Aliases
from ..translation.protobuf import as_text, set_field
from ..translation.sampling import Constraint, start_request
from ..translation.tools import ToolSet
from . import declarations as declared

# Claude Code starts its system prompt with such a line. It differs between requests, so no prefix would be cached.
_BILLING_LINE = "x-anthropic-billing-header"
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none"}


class ParsedRequest(NamedTuple):
    request: GenerateRequest
    aliases: Aliases
    stream: bool
    timeout: float | None


def parse_messages(body: Any, ignored: IgnoredFields) -> ParsedRequest:
    fields = read(declared.MessagesRequest, body, ignored)
    return ParsedRequest(*_translate(fields), bool(fields.stream), fields.timeout)


def parse_count_tokens(body: Any, ignored: IgnoredFields) -> tuple[TokenizeRequest, Aliases]:
    request, aliases = _translate(read(declared.CountTokensRequest, body, ignored))
    return TokenizeRequest(model=request.model, messages=request.messages, chat=request.chat), aliases


def _translate(fields: declared.CountTokensRequest) -> tuple[GenerateRequest, Aliases]:
    aliases = {"tool_name": "tool_choice.name", "stop": "stop_sequences"}
    config = fields.output_config or declared.OutputConfig()
    formats = {"output_config.format": config.format, "output_format": fields.output_format}
    constraints = [Constraint(alias, "json_schema", form.schema_) for alias, form in formats.items() if form]
    request = start_request(fields, aliases, constraints)
    request.fit_limits = request.chat.fit_effort = True
    set_field(request.sampling, "stop", fields.stop_sequences)
    _set_thinking(fields, config.effort, request, aliases)
    _set_tool_choice(fields.tool_choice, request.chat)

    reader = _MessageReader(fields)
    turns = reader.conversation.turns
    if turns and turns[-1].role == "assistant" and not turns[-1].calls:  # It is the start of the answer.
        request.chat.continue_final_message = turns[-1].has_text
        if not turns[-1].has_text:
            turns.pop()
    if not (fields.messages and turns):
        raise RequestError("messages", "it is empty")
    reader.conversation.write(request.messages, aliases)
    reader.tools.write(request.chat, aliases)
    return request, aliases


def _set_thinking(
    fields: declared.CountTokensRequest, effort: str | None, request: GenerateRequest, aliases: Aliases
) -> None:
    """Without `thinking`, the template's default holds, as it does in a chat."""
    thinking, variables = fields.thinking, fields.chat_template_kwargs or {}
    if thinking:
        variables = {"enable_thinking": thinking.type != "disabled"} | variables
    set_field(request.chat, "chat_template_kwargs", as_text(variables or None))
    if thinking and thinking.type == "disabled":
        return
    set_field(request.chat, "reasoning_effort", effort)
    if thinking and thinking.budget_tokens is not None:
        aliases["thinking_token_budget"] = alias = "thinking.budget_tokens"
        set_field(request.sampling, "thinking_token_budget", thinking.budget_tokens, alias)


def _set_tool_choice(choice: declared.ToolChoice | None, chat: ChatOptions) -> None:
    if not choice:
        return
    if choice.type != "tool":
        chat.tool_choice = _TOOL_CHOICES[choice.type]
    elif choice.name:
        chat.tool_name = choice.name
    else:
        raise RequestError("tool_choice.name", "it is missing")
    if choice.disable_parallel_tool_use:
        chat.parallel_tool_calls = False


class _MessageReader:
    """Reads a request's tools, its system prompt and its messages, in that order."""

    def __init__(self, fields: declared.CountTokensRequest) -> None:
        self.conversation, self.tools = Conversation(), ToolSet()
        for index, tool in enumerate(fields.tools or ()):
            path = f"tools[{index}]"
            self.tools.declare(_read_tool(tool, path), path, "input_schema", bool(tool.defer_loading))
        if system := _read_system(fields.system):
            self.conversation.add("system", system, "system")
        for index, message in enumerate(fields.messages):
            self._read_message(message, f"messages[{index}]")

    def _read_message(self, message: declared.Message, path: str) -> None:
        """A message's results become turns of their own, ahead of its text."""
        parts: list[Part] = []
        for index, block in enumerate(_as_blocks(message.content)):
            own_path = f"{path}.content[{index}]"
            match block:
                case declared.Thinking() | declared.ToolUse() if message.role != "assistant":
                    raise RequestError(f"{own_path}.type", f"only an assistant's message can have {block.type}")
                case declared.ToolResult() if message.role != "user":
                    raise RequestError(f"{own_path}.type", "only a user's message can have tool_result")
                case declared.Thinking():
                    self.conversation.add_reasoning(block.thinking, path)
                case declared.ToolUse():
                    self.conversation.add_call(block.id, block.name, encode(block.input or {}).decode(), path)
                case declared.ToolResult():
                    self.conversation.add_result(block.tool_use_id, self._read_result(block), own_path)
                case declared.ToolAddition():
                    parts.append(Part("text", self._add_tool(block.tool, f"{own_path}.tool.definition")))
                case declared.ToolRemoval():
                    parts.append(Part("text", self.tools.remove(block.tool.name)))
                case declared.RedactedThinking():
                    pass
                case _:
                    parts += self._parts_of([block])
        if parts or not message.content:
            self.conversation.add(message.role, parts, path)

    def _read_result(self, result: declared.ToolResult) -> list[Part]:
        parts = list(self._parts_of(_as_blocks(result.content or [])))
        # Templates have no place for the flag, so the text has to say it.
        if result.is_error and not any(kind == "text" and "error" in value.lower() for kind, value in parts):
            parts.insert(0, Part("text", "Error:"))
        return parts

    def _add_tool(self, tool: declared.NamedTool | declared.DefinedTool, path: str) -> str:
        if isinstance(tool, declared.NamedTool):
            return self.tools.load(tool.name)
        return self.tools.define(_read_tool(tool.definition, path), path, "input_schema")

    def _parts_of(self, blocks: Iterable[declared.Content]) -> Iterator[Part]:
        for block in blocks:
            match block:
                case declared.Text():
                    yield Part("text", block.text)
                case declared.Image(source=declared.UrlSource(url=url)):
                    yield Part("image_url", url)
                case declared.Image(source=declared.Base64Source(data=data)):
                    yield Part("image_url", f"data:image/*;base64,{data}")
                case declared.Document(source=source):
                    yield from (Part("text", text) for text in (block.title, block.context) if text)
                    content = source.data if isinstance(source, declared.TextSource) else source.content
                    yield from self._parts_of(_as_blocks(content))
                case declared.SearchResult():
                    yield Part("text", f"{block.title} ({block.source})")
                    yield from self._parts_of(block.content)
                case declared.ToolReference():
                    yield Part("text", self.tools.load(block.tool_name))


def _as_blocks(content: str | list[Any]) -> list[Any]:
    return [declared.Text(text=content)] if isinstance(content, str) else content


def _read_system(system: str | list[declared.Text] | None) -> list[Part]:
    texts = (block.text for block in _as_blocks(system or []))
    kept = (text.partition("\n")[2] if text.startswith(_BILLING_LINE) else text for text in texts)
    return [Part("text", text) for text in kept if text]


def _read_tool(tool: declared.Tool, path: str) -> Tool:
    if tool.type not in (None, "custom"):
        reason = (
            f"{quoted(tool.type)} is one of Anthropic's own tools; this server takes only tools with an input_schema"
        )
        raise RequestError(f"{path}.type", reason)
    if tool.input_schema is None:
        raise RequestError(f"{path}.input_schema", "it is missing")
    description = tool.description
    if tool.input_examples:
        description = f"{description or ''}\n\nExamples of its input: {encode(tool.input_examples).decode()}".lstrip()
    schema = as_text(tool.input_schema)
    return Tool(name=tool.name, description=description, parameters=schema, strict=bool(tool.strict))
