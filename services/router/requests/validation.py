"""Validates a request from either API, before a tokenizer or a worker spends anything on it."""

from collections.abc import Sequence

from ...common.errors import RequestError, quoted
from ...common.requests import limits
from ...protocol.common_pb2 import ChatOptions, Sampling
from ...protocol.inference_pb2 import GenerateRequest, PoolingOptions, TokenizeRequest
from .served_model import ServedModel
from .size import size_of

_TOOL_CHOICES = ("none", "auto", "required")


def check_request(requests: Sequence[GenerateRequest], model: ServedModel) -> int:
    """There is a message for each prompt, and the first has the settings for all. Return `n`."""
    request, asked = requests[0], requests[0].sampling
    for each in requests:
        check_input(each, ("prompt", "messages", "token_ids"))
    _check_text_fields(model, request)
    limits.check_count("stop_token_ids", asked.stop_token_ids, limits.MAX_STOP_TOKEN_IDS)
    limits.check_sampling(asked, model.vocab_size, model.max_logprobs)
    _check_constraints(asked)
    check_salt_and_truncation(request)
    limits.check_range("n", n := request.n if request.HasField("n") else 1)
    if n * len(requests) > limits.MAX_CHOICES:
        reason = f"{len(requests)} prompts with {n} choices each are over the limit of {limits.MAX_CHOICES} choices"
        raise RequestError("n", reason)
    return n


def check_salt_and_truncation(request: GenerateRequest | PoolingOptions) -> None:
    if len(request.cache_salt) > limits.MAX_SALT_LENGTH:
        raise RequestError("cache_salt", f"it has more than {limits.MAX_SALT_LENGTH} characters")
    if request.HasField("truncate_prompt_tokens") and (kept := request.truncate_prompt_tokens) < 1 and kept != -1:
        raise RequestError("truncate_prompt_tokens", f"it must be at least 1, or -1, not {kept}")


def check_input(request: GenerateRequest | TokenizeRequest, fields: tuple[str, ...]) -> None:
    given = [field for field in fields if getattr(request, field)]
    if not given and isinstance(request, TokenizeRequest):
        given = ["prompt"]  # An empty text cannot be continued, but its tokens can be counted.
    if len(given) != 1:
        found = f"this request has {' and '.join(given)}" if given else "all are empty"
        raise RequestError(given[1] if given else fields[0], f"give exactly one of {', '.join(fields)}; {found}")
    limits.check_count("messages", request.messages, limits.MAX_MESSAGES)
    for index, message in enumerate(request.messages):
        if message.parts and message.content:
            raise RequestError(f"messages[{index}].parts", "give either these or content")
    if size_of(request).rest > limits.MAX_TEXT_BYTES:
        raise RequestError(given[0], f"but for images, a request may have {limits.MAX_TEXT_BYTES >> 20} MiB")
    if options := request.chat.ListFields():
        if not request.messages:
            raise RequestError(options[0][0].name, "it needs messages, and not a plain prompt")
        _check_chat(request.chat)


def skips_special_tokens(sampling: Sampling) -> bool:
    return sampling.skip_special_tokens or not sampling.HasField("skip_special_tokens")


def is_structured(sampling: Sampling) -> bool:
    kind = sampling.structured_output.WhichOneof("constraint")
    return sampling.structured_output.json_object if kind == "json_object" else kind is not None


def has_thinking_budget(sampling: Sampling) -> bool:
    return sampling.HasField("thinking_token_budget") and sampling.thinking_token_budget >= 0


def _check_chat(chat: ChatOptions) -> None:
    limits.check_count("tools", chat.tools, limits.MAX_TOOLS)
    _check_schema_size("tools", sum(len(tool.parameters.encode()) for tool in chat.tools))
    if sum(len(tool.input_grammar.encode()) for tool in chat.tools) > limits.MAX_INPUT_GRAMMAR_BYTES:
        raise RequestError("tools", f"their grammars are over the limit of {limits.MAX_INPUT_GRAMMAR_BYTES >> 10} KiB")
    names: set[str] = set()
    for index, tool in enumerate(chat.tools):
        if not tool.name or tool.name in names:
            reason = f"an earlier tool is also called {quoted(tool.name)}" if tool.name else "it is empty"
            raise RequestError(f"tools[{index}].name", reason)
        if tool.input_grammar and not tool.strict:
            raise RequestError(f"tools[{index}].input_grammar", "it needs strict to be true")
        names.add(tool.name)
    if chat.tool_choice and chat.tool_choice not in _TOOL_CHOICES:
        reason = f"it must be {', '.join(_TOOL_CHOICES)} or a named tool, not {quoted(chat.tool_choice)}"
        raise RequestError("tool_choice", reason)
    if chat.tool_choice == "required" and not names:
        raise RequestError("tool_choice", "it requires a call, and there are no tools")
    if chat.tool_name and chat.tool_choice:
        raise RequestError("tool_name", "give either this or tool_choice")
    if chat.tool_name and chat.tool_name not in names:
        raise RequestError("tool_name", f"{quoted(chat.tool_name)} is not among the tools")
    if chat.continue_final_message and chat.add_generation_prompt:
        raise RequestError("continue_final_message", "it needs add_generation_prompt to be false, or left out")


def _check_constraints(asked: Sampling) -> None:
    _check_schema_size("structured_output", asked.structured_output.ByteSize())
    limits.check_count("bad_words", asked.bad_words, limits.MAX_BAD_WORDS)
    for word in asked.bad_words:
        if not 0 < len(word) <= limits.MAX_BAD_WORD_LENGTH:
            reason = f"a word must have 1 to {limits.MAX_BAD_WORD_LENGTH} characters, not {len(word)}"
            raise RequestError("bad_words", reason)


def _check_schema_size(field: str, size: int) -> None:
    if size > limits.MAX_SCHEMA_BYTES:
        raise RequestError(field, f"its schemas or grammar have {size} bytes; the limit is {limits.MAX_SCHEMA_BYTES}")


def _check_text_fields(model: ServedModel, request: GenerateRequest) -> None:
    """Under --skip-tokenizer-init, refuse the fields that need a tokenizer."""
    asked = request.sampling
    for field, is_asked, what in (
        ("prompt", request.prompt, "give token ids; a text"),
        ("messages", request.messages, "give a prompt of token ids; a conversation"),
        ("stop", asked.stop, "give stop_token_ids; a stop string"),
        ("add_special_tokens", request.add_special_tokens, "adding them"),
        ("include_stop_str_in_output", asked.include_stop_str_in_output, "a stop token's text"),
        ("skip_special_tokens", not skips_special_tokens(asked), "their text"),
        ("bad_words", asked.bad_words, "a word"),
        ("structured_output", is_structured(asked), "it"),
        ("thinking_token_budget", has_thinking_budget(asked), "it"),
    ):
        if is_asked:
            model.require_tokenizers(field, what)
