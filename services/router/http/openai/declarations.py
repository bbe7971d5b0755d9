"""Every field of the dialect's requests, declared once. Both validation and /openapi.json come from here."""

from collections.abc import Collection
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ....common.requests import limits
from ....protocol.common_pb2 import StructuredOutput
from ..reading.declaration import Declaration, Ignored, MaxEntries, Unsupported, doc
from ..reading.json_types import Array, Boolean, Integer, Json, TokenIds
from ..translation.sampling import Constraint, Label, Model, SamplingFields, TemplateVariables

ClientAddition = Annotated[Any, doc("OpenAI's client adds this to a message that it has parsed. It is not read.")]
AddSpecialTokens = Annotated[
    Boolean | None, doc("Let the tokenizer add BOS and the like. Default: true for a prompt, and false for messages.")
]


class ImageUrl(Declaration):
    ignored: ClassVar[Ignored] = ("detail",)

    url: Annotated[str, doc("A data:, http:, https: or file: URL of a PNG, JPEG, WebP or GIF.")]


class Part(Declaration):
    """It has one of text, image_url, refusal and thinking. `type`, if it is given, must agree."""

    unsupported: ClassVar[Unsupported] = dict.fromkeys(
        ("input_audio", "audio_url", "video_url", "image_embeds", "file"), ()
    )
    ignored: ClassVar[Ignored] = ("cache_control", "prompt_cache_breakpoint", "annotations", "detail", "signature")

    type: Literal["text", "input_text", "output_text", "image_url", "input_image", "refusal", "thinking"] | None = None
    text: str | None = None
    image_url: str | ImageUrl | None = None
    refusal: Annotated[str | None, doc("It reads as text.")] = None
    thinking: Annotated[str | None, doc("In an assistant's turn: it reads as `reasoning`.")] = None
    uuid: Label = None


class CalledFunction(Declaration):
    name: str
    arguments: Annotated[str | Json | None, doc("A JSON object, usually as text.")] = None
    parsed_arguments: ClientAddition = None


class ToolCall(Declaration):
    unsupported: ClassVar[Unsupported] = {"custom": ()}

    function: CalledFunction
    id: str | None = None
    type: Literal["function"] | None = None
    index: ClientAddition = None


class Message(Declaration):
    unsupported: ClassVar[Unsupported] = {"audio": (), "tools": ([],)}
    ignored: ClassVar[Ignored] = ("annotations", "cache_control", "id", "provider_specific_fields")
    keeps_null: ClassVar[Collection[str]] = ("content",)

    role: Annotated[str, doc("system, developer, user, assistant, tool, or any other that the template writes.")]
    content: Annotated[str | Array[str | Part] | None, doc("Only an assistant or a tool may leave it out.")] = None
    name: str | None = None
    tool_calls: Array[ToolCall] | None = None
    function_call: Annotated[CalledFunction | None, doc("The older form of one of `tool_calls`.")] = None
    refusal: Annotated[str | None, doc("It reads as more of the content.")] = None
    tool_call_id: Annotated[str | None, doc("In a tool's turn: the call that it answers.")] = None
    reasoning: str | None = None
    reasoning_content: Annotated[str | None, doc("The older name of `reasoning`.")] = None
    parsed: ClientAddition = None


class Function(Declaration):
    unsupported: ClassVar[Unsupported] = {"defer_loading": (False,), "input_schema": ()}

    name: str
    description: str | None = None
    parameters: Annotated[Json | None, doc("A JSON schema of its arguments.")] = None
    strict: Annotated[
        Boolean | None,
        doc("Hold the arguments to the schema even with tool_choice `auto`, and refuse one that cannot be enforced."),
    ] = None


class Tool(Declaration):
    unsupported: ClassVar[Unsupported] = {"custom": (), "defer_loading": (False,)}

    function: Function
    type: Literal["function"] | None = None


class FunctionName(Declaration):
    name: str


class NamedTool(Declaration):
    unsupported: ClassVar[Unsupported] = {"custom": (), "allowed_tools": ()}

    function: FunctionName
    type: Literal["function"] | None = None


class NamedSchema(Declaration):
    schema_: Annotated[Json, Field(alias="schema")]  # BaseModel has methods called `schema` and `json`.
    name: Label = None
    description: Label = None
    strict: Annotated[Boolean | None, doc("Refuse a keyword that cannot be enforced, rather than skip it.")] = None


class ResponseFormat(Declaration):
    unsupported: ClassVar[Unsupported] = dict.fromkeys(("structures", "triggers", "format"), ())

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: Annotated[
        Json | None, Field(alias="schema"), doc("With the type json_object: a schema for it, as llama.cpp takes one.")
    ] = None


class StreamOptions(Declaration):
    ignored: ClassVar[Ignored] = ("include_obfuscation",)

    include_usage: Annotated[Boolean | None, doc("End with a chunk that has the usage, and no choices.")] = None
    continuous_usage_stats: Annotated[
        Boolean | None, doc("With include_usage: each chunk has the usage of its choice so far.")
    ] = None


_UNSUPPORTED_IN_A_CONVERSATION: Unsupported = {
    **dict.fromkeys(("mm_processor_kwargs", "media_io_kwargs"), ({},)),
    "documents": ([],),
    "chat_template": (),
}
_UNSUPPORTED_IN_A_GENERATION: Unsupported = {
    **dict.fromkeys(("use_beam_search", "watermarking", "return_prompt_text", "return_token_offsets"), (False,)),
    **dict.fromkeys(("functions", "logits_processors"), ([],)),
    **dict.fromkeys(("audio", "moderation", "web_search_options", "guided_whitespace_pattern"), ()),
    **dict.fromkeys(("prompt_embeds", "logprob_token_ids", "repetition_detection", "structural_tag"), ()),
    "best_of": (1,),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "routed_experts_prompt_start": (0,),
    "truncation_side": ("left",),
}
_IGNORED_IN_A_GENERATION = (
    *("store", "service_tier", "verbosity", "prediction", "prompt_cache_options", "prompt_cache_retention"),
    *("stream_interval", "guided_decoding_backend", "vllm_xargs", "kv_transfer_params", "ec_transfer_params"),
    "length_penalty",  # Only a beam search reads it.
    "spaces_between_special_tokens",  # Fast tokenizers add none either way.
)


class GenerationFields(SamplingFields):
    """The fields that chats and completions share."""

    n: Annotated[Integer | None, doc("How many choices each prompt gets.")] = None
    max_tokens: Annotated[Integer | None, doc("0 needs echo or prompt_logprobs.")] = None
    add_special_tokens: AddSpecialTokens = None
    truncate_prompt_tokens: Annotated[
        Integer | None, doc("Keep this many of the prompt's last tokens. -1 keeps what the context has room for.")
    ] = None
    prompt_logprobs: Annotated[Integer | None, doc("Score the prompt's tokens, with this many alternatives.")] = None
    response_format: ResponseFormat | None = None
    guided_json: Annotated[Json | str | None, doc("The older name of structured_outputs.json.")] = None
    guided_regex: Annotated[str | None, doc("The older name of structured_outputs.regex.")] = None
    guided_choice: Annotated[Array[str] | None, doc("The older name of structured_outputs.choice.")] = None
    guided_grammar: Annotated[str | None, doc("The older name of structured_outputs.grammar.")] = None
    stream_options: StreamOptions | None = None
    return_token_ids: Boolean | None = None
    return_tokens_as_token_ids: Annotated[Boolean | None, doc("Logprobs name each token as token_id:N.")] = None
    user: Label = None
    metadata: Label = None
    safety_identifier: Label = None
    prompt_cache_key: Label = None
    session_id: Label = None

    def vllms_constraints(self) -> list[Constraint]:
        older = [
            Constraint("guided_json", "json_schema", self.guided_json),
            Constraint("guided_regex", "regex", self.guided_regex),
            Constraint("guided_choice", "choice", self.guided_choice),
            Constraint("guided_grammar", "grammar", self.guided_grammar),
        ]
        kinds = StructuredOutput.DESCRIPTOR.fields_by_name
        return sorted([*super().vllms_constraints(), *older], key=lambda each: kinds[each.kind].number)


class CompletionRequest(GenerationFields):
    unsupported: ClassVar[Unsupported] = {
        **_UNSUPPORTED_IN_A_GENERATION,
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "suffix": ("",),
    }
    ignored: ClassVar[Ignored] = (  # A prompt passes through no template.
        *_IGNORED_IN_A_GENERATION,
        *_UNSUPPORTED_IN_A_CONVERSATION,
        *("parallel_tool_calls", "add_generation_prompt", "continue_final_message", "chat_template_kwargs"),
        "reasoning_effort",
    )

    prompt: Annotated[str | Array[str] | TokenIds | Array[TokenIds], doc("A text, token ids, or a list of either.")]
    echo: Annotated[Boolean | None, doc("Put the prompt before each choice's text and logprobs.")] = None
    logprobs: Annotated[Integer | None, doc("Give each token's logprob, with this many alternatives.")] = None


Tools = Annotated[Array[Tool] | None, doc("Functions that the model may call.")]
AddGenerationPrompt = Annotated[Boolean | None, doc("Start the assistant's turn. Default: not continue_final_message.")]
ContinueFinalMessage = Annotated[Boolean | None, doc("Leave the last message open, for the answer to continue.")]
ReasoningEffort = Annotated[
    str | None, doc("The template's variable of this name. It also sets enable_thinking, to false only for `none`.")
]


class ChatRequest(GenerationFields):
    unsupported: ClassVar[Unsupported] = {**_UNSUPPORTED_IN_A_GENERATION, **_UNSUPPORTED_IN_A_CONVERSATION}
    ignored: ClassVar[Ignored] = (*_IGNORED_IN_A_GENERATION, "suffix")
    max_entries: ClassVar[MaxEntries] = {"messages": limits.MAX_MESSAGES, "tools": limits.MAX_TOOLS}

    messages: Array[Message]
    tools: Tools = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool | None = None
    parallel_tool_calls: Annotated[Boolean | None, doc("If false, an answer has at most one call.")] = None
    add_generation_prompt: AddGenerationPrompt = None
    continue_final_message: ContinueFinalMessage = None
    chat_template_kwargs: TemplateVariables = None
    reasoning_effort: ReasoningEffort = None
    max_completion_tokens: Annotated[Integer | None, doc("The newer name of max_tokens. It wins.")] = None
    echo: Annotated[Boolean | None, doc("Put the last message before the answer, if they have the same role.")] = None
    logprobs: Boolean | None = None
    top_logprobs: Annotated[Integer | None, doc("With logprobs: how many alternatives.")] = None
    include_reasoning: Annotated[Boolean | None, doc("If false, the reasoning is left out.")] = None


class TokenizeRequest(Declaration):
    """Give either `prompt` or `messages`."""

    unsupported: ClassVar[Unsupported] = _UNSUPPORTED_IN_A_CONVERSATION
    max_entries: ClassVar[MaxEntries] = ChatRequest.max_entries

    model: Model = None
    prompt: str | None = None
    messages: Array[Message] | None = None
    add_special_tokens: AddSpecialTokens = None
    tools: Tools = None
    add_generation_prompt: AddGenerationPrompt = None
    continue_final_message: ContinueFinalMessage = None
    chat_template_kwargs: TemplateVariables = None
    reasoning_effort: ReasoningEffort = None
    return_token_strs: Annotated[Boolean | None, doc("Also give each token's text, as logprobs name it.")] = None


class DetokenizeRequest(Declaration):
    tokens: TokenIds
    model: Model = None
    skip_special_tokens: Boolean | None = None
