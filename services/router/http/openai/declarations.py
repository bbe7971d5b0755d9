"""Every field of the dialect's requests, declared once. Both validation and /openapi.json come from here."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from ....common.requests import limits
from ..reading.declaration import Declaration
from ..reading.json_types import Array, Boolean, Integer, Json, Map, Number, TokenIds

Unsupported = Mapping[str, tuple[Any, ...]]
Ignored = Collection[str]
MaxEntries = Mapping[str, int]


def _doc(description: str) -> Any:
    return Field(description=description)


Label = Annotated[Any, _doc("A label for the caller's own use. It does not affect the answer, and is not stored.")]
ClientAddition = Annotated[Any, _doc("OpenAI's client adds this to a message that it has parsed. It is not read.")]
Model = Annotated[str | None, _doc("A served name. It may be left out where only one model is served.")]
AddSpecialTokens = Annotated[
    Boolean | None, _doc("Let the tokenizer add BOS and the like. Default: true for a prompt, and false for messages.")
]


class ImageUrl(Declaration):
    ignored: ClassVar[Ignored] = ("detail",)

    url: Annotated[str, _doc("A data:, http:, https: or file: URL of a PNG, JPEG, WebP or GIF.")]


class Part(Declaration):
    """It has one of text, image_url, refusal and thinking. `type`, if it is given, must agree."""

    unsupported: ClassVar[Unsupported] = dict.fromkeys(
        ("input_audio", "audio_url", "video_url", "image_embeds", "file"), ()
    )
    ignored: ClassVar[Ignored] = ("cache_control", "prompt_cache_breakpoint", "annotations", "detail", "signature")

    type: Literal["text", "input_text", "output_text", "image_url", "input_image", "refusal", "thinking"] | None = None
    text: str | None = None
    image_url: str | ImageUrl | None = None
    refusal: Annotated[str | None, _doc("It reads as text.")] = None
    thinking: Annotated[str | None, _doc("In an assistant's turn: it reads as `reasoning`.")] = None
    uuid: Label = None


class CalledFunction(Declaration):
    name: str
    arguments: Annotated[str | Json | None, _doc("A JSON object, usually as text.")] = None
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

    role: Annotated[str, _doc("system, developer, user, assistant, tool, or any other that the template writes.")]
    content: Annotated[str | Array[str | Part] | None, _doc("Only an assistant or a tool may leave it out.")] = None
    name: str | None = None
    tool_calls: Array[ToolCall] | None = None
    function_call: Annotated[CalledFunction | None, _doc("The older form of one of `tool_calls`.")] = None
    refusal: Annotated[str | None, _doc("It reads as more of the content.")] = None
    tool_call_id: Annotated[str | None, _doc("In a tool's turn: the call that it answers.")] = None
    reasoning: str | None = None
    reasoning_content: Annotated[str | None, _doc("The older name of `reasoning`.")] = None
    parsed: ClientAddition = None


class Function(Declaration):
    unsupported: ClassVar[Unsupported] = {"defer_loading": (False,), "input_schema": ()}

    name: str
    description: str | None = None
    parameters: Annotated[Json | None, _doc("A JSON schema of its arguments.")] = None
    strict: Annotated[
        Boolean | None,
        _doc("Hold the arguments to the schema even with tool_choice `auto`, and refuse one that cannot be enforced."),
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
    strict: Annotated[Boolean | None, _doc("Refuse a keyword that cannot be enforced, rather than skip it.")] = None


class ResponseFormat(Declaration):
    unsupported: ClassVar[Unsupported] = dict.fromkeys(("structures", "triggers", "format"), ())

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: Annotated[
        Json | None, Field(alias="schema"), _doc("With the type json_object: a schema for it, as llama.cpp takes one.")
    ] = None


class StructuredOutputs(Declaration):
    """Give exactly one of these fields."""

    unsupported: ClassVar[Unsupported] = {
        **dict.fromkeys(("disable_any_whitespace", "disable_additional_properties"), (False,)),
        **dict.fromkeys(("whitespace_pattern", "structural_tag", "json_schema"), ()),
    }
    ignored: ClassVar[Ignored] = ("disable_fallback",)

    json_: Annotated[Json | str | None, Field(alias="json"), _doc("A JSON schema.")] = None
    regex: str | None = None
    choice: Array[str] | None = None
    grammar: Annotated[str | None, _doc("In Lark's notation, or in GBNF.")] = None
    json_object: Boolean | None = None


class StreamOptions(Declaration):
    ignored: ClassVar[Ignored] = ("include_obfuscation",)

    include_usage: Annotated[Boolean | None, _doc("End with a chunk that has the usage, and no choices.")] = None
    continuous_usage_stats: Annotated[
        Boolean | None, _doc("With include_usage: each chunk has the usage of its choice so far.")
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


class GenerationFields(Declaration):
    """The fields that chats and completions share. One that is named like a field of Sampling has its meaning."""

    model: Model = None
    n: Annotated[Integer | None, _doc("How many choices each prompt gets.")] = None
    max_tokens: Annotated[Integer | None, _doc("0 needs echo or prompt_logprobs.")] = None
    min_tokens: Annotated[Integer | None, _doc("Until then, no stop token is chosen and no stop string counts.")] = None
    temperature: Number | None = None
    top_k: Annotated[Integer | None, _doc("0 and -1 keep all.")] = None
    top_p: Number | None = None
    min_p: Number | None = None
    seed: Annotated[Integer | None, _doc("The same request and seed get the same tokens. -1 draws a seed.")] = None
    presence_penalty: Number | None = None
    frequency_penalty: Number | None = None
    repetition_penalty: Number | None = None
    logit_bias: Annotated[Map[int, Number] | None, _doc("From -100 to 100, by token id.")] = None
    allowed_token_ids: TokenIds | None = None
    bad_words: Annotated[Array[str] | None, _doc("The token that would complete one is never chosen.")] = None
    stop: str | Array[str] | None = None
    stop_token_ids: TokenIds | None = None
    include_stop_str_in_output: Boolean | None = None
    ignore_eos: Boolean | None = None
    skip_special_tokens: Boolean | None = None
    add_special_tokens: AddSpecialTokens = None
    truncate_prompt_tokens: Annotated[
        Integer | None, _doc("Keep this many of the prompt's last tokens. -1 keeps what the context has room for.")
    ] = None
    thinking_token_budget: Annotated[
        Integer | None, _doc("End the reasoning after this many tokens. -1 sets no limit. It needs --reasoning-parser.")
    ] = None
    prompt_logprobs: Annotated[Integer | None, _doc("Score the prompt's tokens, with this many alternatives.")] = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Annotated[Json | str | None, _doc("The older name of structured_outputs.json.")] = None
    guided_regex: Annotated[str | None, _doc("The older name of structured_outputs.regex.")] = None
    guided_choice: Annotated[Array[str] | None, _doc("The older name of structured_outputs.choice.")] = None
    guided_grammar: Annotated[str | None, _doc("The older name of structured_outputs.grammar.")] = None
    stream: Annotated[Boolean | None, _doc("Answer with server-sent events.")] = None
    stream_options: StreamOptions | None = None
    return_token_ids: Boolean | None = None
    return_tokens_as_token_ids: Annotated[Boolean | None, _doc("Logprobs name each token as token_id:N.")] = None
    priority: Annotated[Integer | None, _doc("Lower goes first.")] = None
    timeout: Annotated[Number | None, _doc("Seconds for the whole answer.")] = None
    cache_salt: Annotated[str | None, _doc("Only requests with the same one share the prefix cache.")] = None
    request_id: Annotated[str | None, _doc("The response's id ends in it.")] = None
    user: Label = None
    metadata: Label = None
    safety_identifier: Label = None
    prompt_cache_key: Label = None
    session_id: Label = None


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

    prompt: Annotated[str | Array[str] | TokenIds | Array[TokenIds], _doc("A text, token ids, or a list of either.")]
    echo: Annotated[Boolean | None, _doc("Put the prompt before each choice's text and logprobs.")] = None
    logprobs: Annotated[Integer | None, _doc("Give each token's logprob, with this many alternatives.")] = None


Tools = Annotated[Array[Tool] | None, _doc("Functions that the model may call.")]
AddGenerationPrompt = Annotated[
    Boolean | None, _doc("Start the assistant's turn. Default: not continue_final_message.")
]
ContinueFinalMessage = Annotated[Boolean | None, _doc("Leave the last message open, for the answer to continue.")]
TemplateVariables = Annotated[Json | None, _doc("More variables for the chat template.")]
ReasoningEffort = Annotated[
    str | None, _doc("The template's variable of this name. It also sets enable_thinking, to false only for `none`.")
]


class ChatRequest(GenerationFields):
    unsupported: ClassVar[Unsupported] = {**_UNSUPPORTED_IN_A_GENERATION, **_UNSUPPORTED_IN_A_CONVERSATION}
    ignored: ClassVar[Ignored] = (*_IGNORED_IN_A_GENERATION, "suffix")
    max_entries: ClassVar[MaxEntries] = {"messages": limits.MAX_MESSAGES, "tools": limits.MAX_TOOLS}

    messages: Array[Message]
    tools: Tools = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool | None = None
    parallel_tool_calls: Annotated[Boolean | None, _doc("If false, an answer has at most one call.")] = None
    add_generation_prompt: AddGenerationPrompt = None
    continue_final_message: ContinueFinalMessage = None
    chat_template_kwargs: TemplateVariables = None
    reasoning_effort: ReasoningEffort = None
    max_completion_tokens: Annotated[Integer | None, _doc("The newer name of max_tokens. It wins.")] = None
    echo: Annotated[Boolean | None, _doc("Put the last message before the answer, if they have the same role.")] = None
    logprobs: Boolean | None = None
    top_logprobs: Annotated[Integer | None, _doc("With logprobs: how many alternatives.")] = None
    include_reasoning: Annotated[Boolean | None, _doc("If false, the reasoning is left out.")] = None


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
    return_token_strs: Annotated[Boolean | None, _doc("Also give each token's text, as logprobs name it.")] = None


class DetokenizeRequest(Declaration):
    tokens: TokenIds
    model: Model = None
    skip_special_tokens: Boolean | None = None
