"""Translates OpenAI's request bodies into the messages that a gRPC client would send."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec

from ....common.errors import RequestError
from ....common.requests.limits import MAX_CHOICES, MAX_REQUEST_ID_LENGTH, check_count, check_range
from ....protocol import common_pb2, inference_pb2
from ..reading.declaration import read
from ..reading.ignored import IgnoredFields
from ..reading.json_types import Json
from . import declarations as declared
from .errors import Aliases

_LONGEST_TIMEOUT = 86400
_NO_STRUCTURED_OUTPUTS = declared.StructuredOutputs()
# The field that holds a content part's value, where it is not named like the part's type.
_FIELD_OF_TYPE = {"input_text": "text", "output_text": "text", "input_image": "image_url"}
# These fields are copied under the same names, to the Sampling message and to GenerateRequest itself.
_SAMPLING_FIELDS = [
    name for name in declared.GenerationFields.model_fields if name in common_pb2.Sampling.DESCRIPTOR.fields_by_name
]
_REQUEST_FIELDS = ("model", "n", "add_special_tokens", "truncate_prompt_tokens", "priority", "cache_salt")

G = TypeVar("G", bound=declared.GenerationFields, covariant=True)
F = TypeVar("F", bound=declared.GenerationFields)


@dataclass(frozen=True)
class ParsedRequest(Generic[G]):
    fields: G  # Only those that the response depends on.
    prompts: list[inference_pb2.GenerateRequest]  # One for each prompt. The first has the settings for all.
    aliases: Aliases


def parse_completion(body: Any, ignored: IgnoredFields) -> ParsedRequest[declared.CompletionRequest]:
    fields, aliases = read(declared.CompletionRequest, body, ignored), {"token_ids": "prompt"}
    shared = _parse_generation(fields, aliases)
    _set(shared.sampling, "logprobs", fields.logprobs)
    if fields.echo and (fields.logprobs is not None or fields.max_tokens == 0):
        check_range("logprobs", fields.logprobs or 0)
        if fields.prompt_logprobs is None:
            shared.sampling.prompt_logprobs, aliases["prompt_logprobs"] = fields.logprobs or 0, "logprobs"
    prompts = _split_prompts(fields.prompt)
    requests = [shared, *(inference_pb2.GenerateRequest() for _ in prompts[1:])]
    for request, prompt in zip(requests, prompts, strict=True):
        _set(request, "prompt" if isinstance(prompt, str) else "token_ids", prompt, "prompt")
    return ParsedRequest(_without_large_fields(fields), requests, aliases)


def parse_chat(body: Any, ignored: IgnoredFields) -> ParsedRequest[declared.ChatRequest]:
    fields, aliases = read(declared.ChatRequest, body, ignored), {"tool_name": "tool_choice"}
    request = _parse_generation(fields, aliases)
    _parse_conversation(fields, request)
    if not fields.messages:
        raise RequestError("messages", "it is empty")
    if isinstance(fields.tool_choice, declared.NamedTool):
        if not fields.tool_choice.function.name:
            raise RequestError("tool_choice.function.name", "it is empty")
        request.chat.tool_name = fields.tool_choice.function.name
    else:
        _set(request.chat, "tool_choice", fields.tool_choice)
    _set(request.chat, "parallel_tool_calls", fields.parallel_tool_calls)
    check_range("top_logprobs", top := fields.top_logprobs or 0)
    if fields.logprobs:
        aliases["logprobs"] = "top_logprobs"
        _set(request.sampling, "logprobs", top, "top_logprobs")
    elif top:
        raise RequestError("top_logprobs", "it needs logprobs to be true")
    if fields.max_completion_tokens is not None:
        if fields.max_tokens is not None:
            check_range("max_tokens", fields.max_tokens)
        aliases["max_tokens"] = "max_completion_tokens"
        _set(request.sampling, "max_tokens", fields.max_completion_tokens, "max_completion_tokens")
    # The response needs the last message's role, and its text for an echo.
    last, fields = request.messages[-1], _without_large_fields(fields)
    text = last.content or "\n".join(part.text for part in last.parts if part.HasField("text"))
    fields.messages = [declared.Message(role=last.role, content=text if fields.echo else "")]
    return ParsedRequest(fields, [request], aliases)


def parse_tokenize(body: Any, ignored: IgnoredFields) -> tuple[inference_pb2.TokenizeRequest, bool]:
    """Also return whether the tokens' texts are wanted."""
    fields = read(declared.TokenizeRequest, body, ignored)
    if fields.prompt is None and fields.messages is None:
        raise RequestError("prompt", "give either this or messages")
    if fields.prompt is None and not fields.messages:
        raise RequestError("messages", "it is empty")
    request = inference_pb2.TokenizeRequest(model=fields.model, prompt=fields.prompt)
    _set(request, "add_special_tokens", fields.add_special_tokens)
    _parse_conversation(fields, request)
    return request, bool(fields.return_token_strs)


def parse_detokenize(body: Any, ignored: IgnoredFields) -> inference_pb2.DetokenizeRequest:
    fields = read(declared.DetokenizeRequest, body, ignored)
    request = inference_pb2.DetokenizeRequest(model=fields.model)
    _set(request, "skip_special_tokens", fields.skip_special_tokens)
    _set(request, "token_ids", fields.tokens, "tokens")
    return request


def _without_large_fields(fields: F) -> F:
    """Formatting needs only the options. The rest would be held, outside the memory budget, until the answer ends."""
    for name in fields.model_fields_set:
        if not isinstance(getattr(fields, name), int | float | declared.StreamOptions | None):
            setattr(fields, name, None)
    return fields


def _split_prompts(prompt: str | list[Any]) -> list[Any]:
    is_one_prompt = isinstance(prompt, str) or not prompt or isinstance(prompt[0], int)
    prompts = [prompt] if is_one_prompt else list(prompt)
    check_count("prompt", prompts, MAX_CHOICES)
    for index, each in enumerate(prompts):
        if not each:
            raise RequestError("prompt", f"{f'prompt[{index}]' if len(prompts) > 1 else 'it'} is empty")
    return prompts


def _parse_generation(fields: declared.GenerationFields, aliases: Aliases) -> inference_pb2.GenerateRequest:
    if fields.cache_salt == "":
        raise RequestError("cache_salt", "it is empty, which would keep nothing apart")
    if fields.allowed_token_ids == []:
        raise RequestError("allowed_token_ids", "it is empty, which allows no answer")
    if fields.timeout is not None and not 0 < fields.timeout <= _LONGEST_TIMEOUT:
        reason = f"it must be above 0 and at most {_LONGEST_TIMEOUT} seconds, not {fields.timeout:g}"
        raise RequestError("timeout", reason)
    if len(fields.request_id or "") > MAX_REQUEST_ID_LENGTH:
        raise RequestError("request_id", f"it has more than {MAX_REQUEST_ID_LENGTH} characters")
    if not fields.stream:
        fields.stream_options = None
    if isinstance(fields.stop, str):
        fields.stop = [fields.stop]
    request = inference_pb2.GenerateRequest()
    for message, names in ((request, _REQUEST_FIELDS), (request.sampling, _SAMPLING_FIELDS)):
        for name in names:
            if (value := getattr(fields, name)) is not None:
                _set(message, name, value)
    if constraints := _constraints(fields):
        (alias, kind, value), *others = constraints
        if others:
            raise RequestError(others[0][0], f"give either this or {alias}")
        aliases["structured_output"] = alias
        if kind == "choice":
            request.sampling.structured_output.choice.CopyFrom(common_pb2.Choices(texts=value))
        else:
            _set(request.sampling.structured_output, kind, _as_text(value))
        if (form := fields.response_format) and form.json_schema:
            request.sampling.structured_output.strict = bool(form.json_schema.strict)
    return request


def _constraints(fields: declared.GenerationFields) -> list[tuple[str, str, Any]]:
    """For each structured output that was given: the client's name for it, its field of StructuredOutput, its value."""
    given: list[tuple[str, str, Any]] = []
    if form := fields.response_format:
        if (form.type == "json_schema") != bool(form.json_schema):
            reason = "it needs the type json_schema" if form.json_schema else "it is missing"
            raise RequestError("response_format.json_schema", reason)
        if form.type != "text":
            given.append(("response_format", form.type, form.json_schema.schema_ if form.json_schema else True))
        if form.schema_ is not None and form.type == "json_object":
            given[-1] = ("response_format.schema", "json_schema", form.schema_)
    newer = fields.structured_outputs or _NO_STRUCTURED_OUTPUTS
    candidates = [
        ("structured_outputs.json_object", "json_object", newer.json_object or None),
        ("structured_outputs.json", "json_schema", newer.json_),
        ("guided_json", "json_schema", fields.guided_json),
        ("structured_outputs.regex", "regex", newer.regex),
        ("guided_regex", "regex", fields.guided_regex),
        ("structured_outputs.choice", "choice", newer.choice),
        ("guided_choice", "choice", fields.guided_choice),
        ("structured_outputs.grammar", "grammar", newer.grammar),
        ("guided_grammar", "grammar", fields.guided_grammar),
    ]
    given += [(alias, kind, value) for alias, kind, value in candidates if value is not None]
    return given


def _parse_conversation(
    fields: declared.ChatRequest | declared.TokenizeRequest,
    request: inference_pb2.GenerateRequest | inference_pb2.TokenizeRequest,
) -> None:
    for index, message in enumerate(fields.messages or ()):
        _parse_message(message, request.messages.add(), f"messages[{index}]")
    for function in (tool.function for tool in fields.tools or ()):
        schema = _as_text(function.parameters)
        request.chat.tools.add(
            name=function.name, description=function.description, parameters=schema, strict=function.strict
        )
    if fields.messages or fields.add_generation_prompt is False:
        _set(request.chat, "add_generation_prompt", fields.add_generation_prompt)
    if fields.messages:
        _set(request.chat, "reasoning_effort", fields.reasoning_effort)
    _set(request.chat, "continue_final_message", fields.continue_final_message)
    _set(request.chat, "chat_template_kwargs", _as_text(fields.chat_template_kwargs or None))


def _parse_message(fields: declared.Message, message: common_pb2.Message, path: str) -> None:
    if "content" not in fields.model_fields_set and fields.role not in ("assistant", "tool"):
        raise RequestError(f"{path}.content", "it is missing")
    given = fields.content if isinstance(fields.content, list) else filter(None, [fields.content])
    parts = [_parse_part(part, f"{path}.content[{index}]") for index, part in enumerate(given)]
    thoughts = [value for kind, value in parts if kind == "thinking"]
    parts = [(kind, value) for kind, value in parts if kind != "thinking"]
    if fields.refusal:
        parts.append(("text", fields.refusal))
    if any(kind != "text" for kind, _ in parts):
        for kind, value in parts:
            setattr(message.parts.add(), kind, value)
    else:
        message.content = "\n".join(text for _, text in parts)
    message.role = fields.role
    _set(message, "name", fields.name)
    _set(message, "tool_call_id", fields.tool_call_id)
    _set(message, "reasoning", fields.reasoning or fields.reasoning_content or "\n".join(thoughts))
    called = fields.function_call  # Clients written in Go send an empty one when there is none.
    older = [declared.ToolCall(function=called)] if called and (called.name or called.arguments) else []
    for index, call in enumerate(fields.tool_calls or older):
        arguments = _as_text(call.function.arguments)
        message.tool_calls.add(index=index, id=call.id, name=call.function.name, arguments=arguments)


def _parse_part(part: declared.Part | str, path: str) -> tuple[str, str]:
    """Return its kind, which is text, image_url or thinking, and its value."""
    if isinstance(part, str):
        return "text", part
    given = [name for name in ("text", "image_url", "refusal", "thinking") if getattr(part, name) is not None]
    kind = _FIELD_OF_TYPE.get(part.type, part.type) if part.type else next(iter(given), "text")
    if others := [name for name in given if name != kind]:
        raise RequestError(f"{path}.{others[0]}", f"it needs a part of its own, with the type {others[0]}")
    if (value := getattr(part, kind)) is None:
        raise RequestError(f"{path}.{kind}", "it is missing")
    return "text" if kind == "refusal" else kind, value.url if isinstance(value, declared.ImageUrl) else value


def _as_text(value: Json | str | None) -> str | None:
    return msgspec.json.encode(value).decode() if isinstance(value, dict) else value


def _set(message: Any, name: str, value: Any, alias: str = "") -> None:
    """Set a protobuf field, unless the value is None. `alias` is the client's name for it, if that differs."""
    try:
        if isinstance(value, list):
            getattr(message, name).extend(value)
        elif isinstance(value, dict):
            getattr(message, name).update(value)
        elif value is not None:
            setattr(message, name, value)
    except (ValueError, OverflowError):
        raise RequestError(alias or name, "it holds a number that is out of range") from None
