"""Every field of the dialect's requests, declared once. Both validation and /openapi.json come from here."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field

from ..reading.declaration import Declaration, Ignored, Misplaced, Unsupported, doc
from ..reading.json_types import Array, Boolean, Integer, Json
from ..translation.sampling import Label, SamplingFields, TemplateVariables

_BY_TYPE = Field(discriminator="type")
Deferred = Annotated[Boolean | None, doc("The model sees it only once the client's tool search has found it.")]


class FunctionTool(Declaration):
    ignored: ClassVar[Ignored] = ("allowed_callers", "output_schema")

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Annotated[Json | None, doc("A JSON schema of its arguments.")] = None
    strict: Annotated[Boolean | None, doc("Hold the arguments to the schema even with tool_choice `auto`.")] = None
    defer_loading: Deferred = None


class FreeText(Declaration):
    type: Literal["text"]


class Grammar(Declaration):
    type: Literal["grammar"]
    syntax: Literal["lark", "regex"]
    definition: str


class CustomTool(Declaration):
    """Its input is one text."""

    ignored: ClassVar[Ignored] = ("allowed_callers",)

    type: Literal["custom"]
    name: str
    description: str | None = None
    format: Annotated[FreeText | Grammar, _BY_TYPE] | None = None
    defer_loading: Deferred = None


class Namespace(Declaration):
    """The model sees each of its tools as NAMESPACE__NAME."""

    type: Literal["namespace"]
    name: str
    description: str = ""
    tools: Array[Annotated[FunctionTool | CustomTool, _BY_TYPE]]


class ToolSearch(Declaration):
    """The client searches its deferred tools. If the server is asked to, the model sees all of them from the start."""

    type: Literal["tool_search"]
    execution: Literal["server", "client"] = "server"
    description: str | None = None
    parameters: Json | None = None


class WebSearch(Declaration):
    """Codex offers it by default. It is left out, so the model never searches."""

    ignored: ClassVar[Ignored] = (
        *("external_web_access", "filters", "search_content_types", "search_context_size", "user_location"),
    )

    type: Literal["web_search", "web_search_preview"]


Tool = FunctionTool | CustomTool | Namespace | ToolSearch | WebSearch
Tools = Array[Annotated[Tool, _BY_TYPE]]


class Text(Declaration):
    ignored: ClassVar[Ignored] = ("annotations", "logprobs", "parsed", "prompt_cache_breakpoint")

    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: str


class Refusal(Declaration):
    type: Literal["refusal"]
    refusal: Annotated[str, doc("It reads as text.")]


class Image(Declaration):
    unsupported: ClassVar[Unsupported] = {"file_id": ()}
    ignored: ClassVar[Ignored] = ("detail", "prompt_cache_breakpoint")

    type: Literal["input_image"]
    image_url: Annotated[str, doc("A data:, http:, https: or file: URL of a PNG, JPEG, WebP or GIF.")]


Content = str | Array[Annotated[Text | Refusal | Image, _BY_TYPE]]


class BaseItem(Declaration):
    ignored: ClassVar[Ignored] = ("phase", "caller", "execution", "parsed_arguments")

    id: Label = None
    status: Annotated[str | None, doc("The answer continues a last assistant's message that is `incomplete`.")] = None


class Message(BaseItem):
    misplaced: ClassVar[Misplaced] = {"tool_calls": "function_call items"}

    type: Literal["message"] = "message"
    role: Literal["user", "assistant", "system", "developer"]
    content: Content


class Reasoning(BaseItem):
    """Its text is the first that it has of `content`, this server's `encrypted_content`, and `summary`."""

    type: Literal["reasoning"]
    content: Array[Text] | None = None
    encrypted_content: str | None = None
    summary: Array[Text] | None = None


class FunctionCall(BaseItem):
    type: Literal["function_call"]
    call_id: str
    name: str
    namespace: str | None = None
    arguments: Annotated[str | Json, doc("A JSON object, usually as text.")]


class CustomToolCall(BaseItem):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    namespace: str | None = None
    input: str


class CallOutput(BaseItem):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    output: Content
    name: Label = None
    namespace: Label = None


class ToolSearchCall(BaseItem):
    type: Literal["tool_search_call"]
    call_id: str = ""
    arguments: str | Json | None = None


class ToolSearchOutput(BaseItem):
    type: Literal["tool_search_output"]
    call_id: str = ""
    tools: Tools


class AdditionalTools(BaseItem):
    type: Literal["additional_tools"]
    role: Literal["developer"] = "developer"
    tools: Tools


class ItemReference(Declaration):
    type: Literal["item_reference"] = "item_reference"
    id: Annotated[str, doc("An output item of a stored response.")]


def _with_type(item: Any) -> Any:
    """Messages and references may leave it out."""
    if isinstance(item, dict) and item.get("type") is None:
        item["type"] = "item_reference" if item.keys() - {"type"} == {"id"} else "message"
    return item


Call = FunctionCall | CustomToolCall | ToolSearchCall
Item = Message | Reasoning | Call | CallOutput | ToolSearchOutput | AdditionalTools | ItemReference
Items = Array[Annotated[Item, _BY_TYPE, BeforeValidator(_with_type)]]


class StoredItems(Declaration):
    """Not a request: it reads the items that come back from the store."""

    input: Items


class NamedTool(Declaration):
    type: Literal["function", "custom"]
    name: str
    namespace: str | None = None


class AllowedTools(Declaration):
    """The model sees only these."""

    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Array[NamedTool]


class PlainFormat(Declaration):
    type: Literal["text", "json_object"]


class SchemaFormat(Declaration):
    type: Literal["json_schema"]
    schema_: Annotated[Json, Field(alias="schema")]  # BaseModel has a method called `schema`.
    name: str = ""
    description: str | None = None
    strict: Annotated[Boolean | None, doc("Refuse a keyword that cannot be enforced, rather than skip it.")] = None


class TextConfig(Declaration):
    ignored: ClassVar[Ignored] = ("verbosity",)

    format: Annotated[PlainFormat | SchemaFormat, _BY_TYPE] = PlainFormat(type="text")


class ReasoningConfig(Declaration):
    ignored: ClassVar[Ignored] = ("summary", "generate_summary", "context")

    effort: Annotated[str | None, doc("The chat template's variable `reasoning_effort`.")] = None


class ResponsesRequest(SamplingFields):
    misplaced: ClassVar[Misplaced] = {"messages": "input", "system": "instructions", "response_format": "text.format"}
    unsupported: ClassVar[Unsupported] = {
        **dict.fromkeys(("conversation", "prompt", "moderation", "previous_input_messages", "chat_template"), ()),
        **dict.fromkeys(("mm_processor_kwargs", "media_io_kwargs"), ({},)),
        "enable_response_messages": (False,),
    }
    ignored: ClassVar[Ignored] = (
        *("service_tier", "stream_options", "prompt_cache_options", "prompt_cache_retention", "context_management"),
        *("vllm_xargs", "kv_transfer_params"),
        "max_tool_calls",  # It counts only calls to OpenAI's own tools.
    )

    input: str | Items | None = None
    instructions: Annotated[str | None, doc("A system message. A later response does not inherit it.")] = None
    previous_response_id: Annotated[str | None, doc("A stored response, whose input and output come first.")] = None
    store: Annotated[Boolean, doc("Keep the response in this router's memory, while there is room.")] = True
    background: Annotated[Boolean, doc("Go on without the client, which fetches the response later.")] = False
    max_output_tokens: Annotated[Integer | None, doc("It is cut to the room that the prompt leaves.")] = None
    tools: Tools | None = None
    tool_choice: Literal["none", "auto", "required"] | Annotated[NamedTool | AllowedTools, _BY_TYPE] = "auto"
    parallel_tool_calls: Annotated[Boolean, doc("If false, a response has at most one call.")] = True
    reasoning: ReasoningConfig = ReasoningConfig()
    text: TextConfig = TextConfig()
    truncation: Annotated[Literal["auto", "disabled"], doc("`auto` leaves out the oldest turns to fit.")] = "disabled"
    include: Annotated[
        Array[str] | None, doc("reasoning.encrypted_content and message.output_text.logprobs add those fields.")
    ] = None
    top_logprobs: Annotated[Integer | None, doc("With logprobs: how many alternatives.")] = None
    chat_template_kwargs: TemplateVariables = None
    metadata: Annotated[Json | None, doc("The response repeats it.")] = None
    user: Label = None
    safety_identifier: Label = None
    prompt_cache_key: Label = None
    client_metadata: Label = None
