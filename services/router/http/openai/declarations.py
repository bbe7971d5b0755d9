"""Every field of every HTTP request, declared once. Reading a body and the OpenAPI document both come from here."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from ....common.requests import limits
from ..reading.declaration import Declaration, Json

Lacking = Mapping[str, tuple[Any, ...]]
Ignored = Collection[str]
Most = Mapping[str, int]


def _says(description: str) -> Meta:
    return Meta(description=description)


Label = Annotated[Any, _says("For the caller's own books. It asks nothing of the answer, and is not stored.")]
Copy = Annotated[Any, _says("What OpenAI's client adds to a turn that it has parsed. It is not read.")]
Model = Annotated[str | None, _says("A served name. It may be left out where only one model is served.")]
AddSpecialTokens = Annotated[
    bool | None, _says("Let the tokenizer add BOS and the like. Default: true for a prompt, and false for messages.")
]


class ImageUrl(Declaration):
    ignored: ClassVar[Ignored] = ("detail",)

    url: Annotated[str, _says("A data:, http:, https: or file: URL of a PNG, JPEG, WebP or GIF.")]


class Part(Declaration):
    """It has one of text, image_url, refusal and thinking. `type`, if it is given, must agree."""

    lacking: ClassVar[Lacking] = dict.fromkeys(("input_audio", "audio_url", "video_url", "image_embeds", "file"), ())
    ignored: ClassVar[Ignored] = ("cache_control", "prompt_cache_breakpoint", "annotations", "detail", "signature")

    type: Literal["text", "input_text", "output_text", "image_url", "input_image", "refusal", "thinking"] | None = None
    text: str | None = None
    image_url: ImageUrl | str | None = None
    refusal: Annotated[str | None, _says("It reads as text.")] = None
    thinking: Annotated[str | None, _says("In an assistant's turn: it reads as `reasoning`.")] = None
    uuid: Label = None


class CalledFunction(Declaration):
    name: str
    arguments: Annotated[str | Json | None, _says("A JSON object, usually as text.")] = None
    parsed_arguments: Copy = None


class ToolCall(Declaration):
    lacking: ClassVar[Lacking] = {"custom": ()}

    function: CalledFunction
    id: str | None = None
    type: Literal["function"] | None = None
    index: Copy = None


class Message(Declaration):
    lacking: ClassVar[Lacking] = {"audio": (), "tools": ([],)}
    ignored: ClassVar[Ignored] = ("annotations", "cache_control", "id", "provider_specific_fields")
    null_means: ClassVar[Json] = {"content": ""}

    role: Annotated[str, _says("system, developer, user, assistant, tool, or any other that the template writes.")]
    content: Annotated[str | list[Part | str] | None, _says("Only an assistant or a tool may leave it out.")] = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    function_call: Annotated[CalledFunction | None, _says("The older form of one of `tool_calls`.")] = None
    refusal: Annotated[str | None, _says("It reads as more of the content.")] = None
    tool_call_id: Annotated[str | None, _says("In a tool's turn: the call that it answers.")] = None
    reasoning: str | None = None
    reasoning_content: Annotated[str | None, _says("The older name of `reasoning`.")] = None
    parsed: Copy = None


class Function(Declaration):
    lacking: ClassVar[Lacking] = {"defer_loading": (False,), "input_schema": ()}

    name: str
    description: str | None = None
    parameters: Annotated[Json | None, _says("A JSON schema of its arguments.")] = None
    strict: Annotated[
        bool | None,
        _says("Hold the arguments to the schema even with tool_choice `auto`, and refuse one that cannot be enforced."),
    ] = None


class Tool(Declaration):
    lacking: ClassVar[Lacking] = {"custom": (), "defer_loading": (False,)}

    function: Function
    type: Literal["function"] | None = None


class FunctionName(Declaration):
    name: str


class NamedTool(Declaration):
    lacking: ClassVar[Lacking] = {"custom": (), "allowed_tools": ()}

    function: FunctionName
    type: Literal["function"] | None = None


class NamedSchema(Declaration):
    schema: Json
    name: Label = None
    description: Label = None
    strict: Annotated[bool | None, _says("Refuse a keyword that cannot be enforced, rather than pass it over.")] = None


class ResponseFormat(Declaration):
    lacking: ClassVar[Lacking] = dict.fromkeys(("structures", "triggers", "format"), ())

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema: Annotated[Json | None, _says("With the type json_object: a schema for it, as llama.cpp takes one.")] = None


class StructuredOutputs(Declaration):
    """Give one field."""

    lacking: ClassVar[Lacking] = {
        **dict.fromkeys(("disable_any_whitespace", "disable_additional_properties"), (False,)),
        **dict.fromkeys(("whitespace_pattern", "structural_tag", "json_schema"), ()),
    }
    ignored: ClassVar[Ignored] = ("disable_fallback",)

    json: Annotated[Json | str | None, _says("A JSON schema.")] = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: Annotated[str | None, _says("In Lark's notation, or in GBNF.")] = None
    json_object: bool | None = None


class StreamOptions(Declaration):
    ignored: ClassVar[Ignored] = ("include_obfuscation",)

    include_usage: Annotated[bool | None, _says("End with a chunk that has the usage, and no choices.")] = None
    continuous_usage_stats: Annotated[
        bool | None, _says("With include_usage: each chunk has the usage of its choice so far.")
    ] = None


_LACKING_IN_A_CONVERSATION: Lacking = {
    **dict.fromkeys(("mm_processor_kwargs", "media_io_kwargs"), ({},)),
    "documents": ([],),
    "chat_template": (),
}
_LACKING_IN_A_GENERATION: Lacking = {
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


class GenerationFields(Declaration, kw_only=True):
    """What both routes take. Those with a name of the Sampling message have its meaning."""

    model: Model = None
    n: Annotated[int | None, _says("How many choices each prompt gets.")] = None
    max_tokens: Annotated[int | None, _says("0 needs echo or prompt_logprobs.")] = None
    min_tokens: Annotated[int | None, _says("Until then, no stop token is chosen and no stop string counts.")] = None
    temperature: float | None = None
    top_k: Annotated[int | None, _says("0 and -1 keep all.")] = None
    top_p: float | None = None
    min_p: float | None = None
    seed: Annotated[int | None, _says("The same request and seed get the same tokens. -1 draws a seed.")] = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Annotated[dict[int, float] | None, _says("From -100 to 100, by token id.")] = None
    allowed_token_ids: list[int] | None = None
    bad_words: Annotated[list[str] | None, _says("The token that would complete one is never chosen.")] = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    include_stop_str_in_output: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    add_special_tokens: AddSpecialTokens = None
    truncate_prompt_tokens: Annotated[
        int | None, _says("Keep this many of the prompt's last tokens. -1 keeps what the context has room for.")
    ] = None
    thinking_token_budget: Annotated[
        int | None, _says("End the reasoning after this many tokens. -1 sets no limit. It needs --reasoning-parser.")
    ] = None
    prompt_logprobs: Annotated[int | None, _says("Score the prompt's tokens, with this many alternatives.")] = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Annotated[Json | str | None, _says("The older name of structured_outputs.json.")] = None
    guided_regex: Annotated[str | None, _says("The older name of structured_outputs.regex.")] = None
    guided_choice: Annotated[list[str] | None, _says("The older name of structured_outputs.choice.")] = None
    guided_grammar: Annotated[str | None, _says("The older name of structured_outputs.grammar.")] = None
    stream: Annotated[bool | None, _says("Answer with server-sent events.")] = None
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    return_tokens_as_token_ids: Annotated[bool | None, _says("Logprobs name each token as token_id:N.")] = None
    priority: Annotated[int | None, _says("Lower goes first.")] = None
    timeout: Annotated[float | None, _says("Seconds for the whole answer.")] = None
    cache_salt: Annotated[str | None, _says("Only requests with the same one share the prefix cache.")] = None
    request_id: Annotated[str | None, _says("The response's id ends in it.")] = None
    user: Label = None
    metadata: Label = None
    safety_identifier: Label = None
    prompt_cache_key: Label = None
    session_id: Label = None


class CompletionRequest(GenerationFields, kw_only=True):
    lacking: ClassVar[Lacking] = {
        **_LACKING_IN_A_GENERATION,
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "suffix": ("",),
    }
    ignored: ClassVar[Ignored] = (  # A prompt passes through no template.
        *_IGNORED_IN_A_GENERATION,
        *_LACKING_IN_A_CONVERSATION,
        *("parallel_tool_calls", "add_generation_prompt", "continue_final_message", "chat_template_kwargs"),
        "reasoning_effort",
    )

    prompt: Annotated[str | list[int | str | list[int]], _says("A text, token ids, or a list of either.")]
    echo: Annotated[bool | None, _says("Put the prompt before each choice's text and logprobs.")] = None
    logprobs: Annotated[int | None, _says("Give each token's logprob, with this many alternatives.")] = None


Tools = Annotated[list[Tool] | None, _says("Functions that the model may call.")]
AddGenerationPrompt = Annotated[bool | None, _says("Start the assistant's turn. Default: unless the next is true.")]
ContinueFinalMessage = Annotated[bool | None, _says("Leave the last message open, for the answer to continue.")]
TemplateVariables = Annotated[Json | None, _says("More variables for the chat template.")]
ReasoningEffort = Annotated[
    str | None, _says("The template's variable of this name. It also sets enable_thinking, to false only for `none`.")
]


class ChatRequest(GenerationFields, kw_only=True):
    lacking: ClassVar[Lacking] = {**_LACKING_IN_A_GENERATION, **_LACKING_IN_A_CONVERSATION}
    ignored: ClassVar[Ignored] = (*_IGNORED_IN_A_GENERATION, "suffix")
    most: ClassVar[Most] = {"messages": limits.MAX_MESSAGES, "tools": limits.MAX_TOOLS}

    messages: list[Message]
    tools: Tools = None
    tool_choice: Literal["none", "auto", "required"] | NamedTool | None = None
    parallel_tool_calls: Annotated[bool | None, _says("If false, an answer has at most one call.")] = None
    add_generation_prompt: AddGenerationPrompt = None
    continue_final_message: ContinueFinalMessage = None
    chat_template_kwargs: TemplateVariables = None
    reasoning_effort: ReasoningEffort = None
    max_completion_tokens: Annotated[int | None, _says("The newer name of max_tokens. It wins.")] = None
    echo: Annotated[bool | None, _says("Put the last message before the answer, if they have one role.")] = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int | None, _says("With logprobs: how many alternatives.")] = None
    include_reasoning: Annotated[bool | None, _says("If false, the reasoning is left out.")] = None


class TokenizeRequest(Declaration):
    """Give either `prompt` or `messages`."""

    lacking: ClassVar[Lacking] = _LACKING_IN_A_CONVERSATION
    most: ClassVar[Most] = ChatRequest.most

    model: Model = None
    prompt: str | None = None
    messages: list[Message] | None = None
    add_special_tokens: AddSpecialTokens = None
    tools: Tools = None
    add_generation_prompt: AddGenerationPrompt = None
    continue_final_message: ContinueFinalMessage = None
    chat_template_kwargs: TemplateVariables = None
    reasoning_effort: ReasoningEffort = None
    return_token_strs: Annotated[bool | None, _says("Also give each token's text, as logprobs name it.")] = None


class DetokenizeRequest(Declaration):
    tokens: list[int]
    model: Model = None
    skip_special_tokens: bool | None = None
