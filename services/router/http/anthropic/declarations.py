"""Every field of the dialect's requests, declared once. Both validation and /openapi.json come from here."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ....common.requests import limits
from ..reading.declaration import Declaration, Ignored, MaxEntries, Misplaced, Unsupported, doc
from ..reading.json_types import Array, Boolean, Integer, Json
from ..translation.sampling import Label, SamplingFields, TemplateVariables

_BY_TYPE = Field(discriminator="type")


class Block(Declaration):
    ignored: ClassVar[Ignored] = ("cache_control", "citations", "caller", "parsed_output", "toolset_name", "status")


class Text(Block):
    type: Literal["text"] = "text"
    text: str


class Base64Source(Declaration):
    type: Literal["base64"]
    data: Annotated[str, doc("A PNG, JPEG, WebP or GIF file.")]
    media_type: Annotated[str | None, doc("It is not read, since the file itself tells.")] = None


class UrlSource(Declaration):
    type: Literal["url"]
    url: str


class Image(Block):
    type: Literal["image"]
    source: Annotated[Base64Source | UrlSource, _BY_TYPE]


class TextSource(Declaration):
    ignored: ClassVar[Ignored] = ("media_type",)

    type: Literal["text"]
    data: str


class ContentSource(Declaration):
    type: Literal["content"]
    content: str | Array[Annotated[Text | Image, _BY_TYPE]]


class Document(Block):
    """It reads as its title, its context and its text. A PDF is refused."""

    type: Literal["document"]
    source: Annotated[TextSource | ContentSource, _BY_TYPE]
    title: str | None = None
    context: str | None = None


class SearchResult(Block):
    type: Literal["search_result"]
    source: str
    title: str
    content: Array[Text]


class ToolReference(Block):
    """It loads a tool that has `defer_loading`."""

    type: Literal["tool_reference"]
    tool_name: str


Content = Text | Image | Document | SearchResult | ToolReference


class Thinking(Block):
    type: Literal["thinking"]
    thinking: str
    signature: Annotated[Any, doc("It is not checked.")] = None


class RedactedThinking(Block):
    """Only Anthropic can read it, so it is left out."""

    ignored: ClassVar[Ignored] = ("data",)

    type: Literal["redacted_thinking"]


class ToolUse(Block):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json | None = None


class ToolResult(Block):
    type: Literal["tool_result"]
    tool_use_id: str
    content: str | Array[Annotated[Content, _BY_TYPE]] | None = None
    is_error: Boolean | None = None


class Tool(Declaration):
    ignored: ClassVar[Ignored] = ("cache_control", "eager_input_streaming", "allowed_callers")

    type: Annotated[str | None, doc("`custom`. Anthropic's own tools, such as its web search, are refused.")] = None
    name: str
    description: str | None = None
    input_schema: Json | None = None
    input_examples: Annotated[Array[Json] | None, doc("They are added to the description.")] = None
    strict: Annotated[Boolean | None, doc("Hold the input to the schema even with the tool_choice `auto`.")] = None
    defer_loading: Annotated[Boolean | None, doc("The model sees it only once a message loads it.")] = None


class NamedTool(Declaration):
    type: Literal["tool_reference"]
    name: str


class DefinedTool(Declaration):
    type: Literal["tool_definition"]
    definition: Tool


class ToolAddition(Block):
    type: Literal["tool_addition"]
    tool: Annotated[NamedTool | DefinedTool, _BY_TYPE]


class ToolRemoval(Block):
    type: Literal["tool_removal"]
    tool: NamedTool


AnyBlock = Content | Thinking | RedactedThinking | ToolUse | ToolResult | ToolAddition | ToolRemoval


class Message(Declaration):
    misplaced: ClassVar[Misplaced] = {"tool_calls": "tool_use blocks"}
    ignored: ClassVar[Ignored] = ("cache_control",)

    role: Literal["user", "assistant", "system"]
    content: str | Array[Annotated[AnyBlock, _BY_TYPE]]


class ToolChoice(Declaration):
    type: Literal["auto", "any", "tool", "none"]
    name: Annotated[str | None, doc("With the type `tool`.")] = None
    disable_parallel_tool_use: Boolean | None = None


class ThinkingConfig(Declaration):
    ignored: ClassVar[Ignored] = ("display",)

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[Integer | None, doc("End the reasoning after this many tokens.")] = None


class OutputFormat(Declaration):
    type: Literal["json_schema"] | None = None
    schema_: Annotated[Json, Field(alias="schema")]  # BaseModel has a method called `schema`.


class OutputConfig(Declaration):
    effort: Annotated[str | None, doc("The chat template's variable `reasoning_effort`.")] = None
    format: OutputFormat | None = None


class CountTokensRequest(SamplingFields):
    misplaced: ClassVar[Misplaced] = {
        "input": "messages",
        "instructions": "system",
        "response_format": "output_config.format",
    }
    unsupported: ClassVar[Unsupported] = {"mcp_servers": ([],), **dict.fromkeys(("container", "thread"), ())}
    ignored: ClassVar[Ignored] = (
        *("cache_control", "context_management", "diagnostics", "inference_geo", "service_tier", "speed"),
        "kv_transfer_params",
    )
    max_entries: ClassVar[MaxEntries] = {"messages": limits.MAX_MESSAGES}

    messages: Array[Message]
    system: str | Array[Text] | None = None
    tools: Array[Tool] | None = None
    tool_choice: ToolChoice | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: Annotated[OutputFormat | None, doc("The older name of output_config.format.")] = None
    stop_sequences: Array[str] | None = None
    chat_template_kwargs: TemplateVariables = None
    metadata: Label = None


class MessagesRequest(CountTokensRequest):
    max_tokens: Annotated[Integer, doc("It is cut to the room that the prompt leaves in the context.")]
