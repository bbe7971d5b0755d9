"""Translates OpenAI's request bodies into the messages that a gRPC client would send."""

from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ....common.errors import RequestError
from ....common.requests.limits import MAX_CHOICES, check_count, check_range
from ....protocol import common_pb2, inference_pb2
from ..reading.declaration import read
from ..reading.ignored import IgnoredFields
from ..translation.names import Aliases
from ..translation.protobuf import as_text, set_field
from ..translation.sampling import Constraint, start_request
from . import declarations as declared

# The field that holds a content part's value, where it is not named like the part's type.
_FIELD_OF_TYPE = {"input_text": "text", "output_text": "text", "input_image": "image_url"}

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
    set_field(shared.sampling, "logprobs", fields.logprobs)
    if fields.echo and (fields.logprobs is not None or fields.max_tokens == 0):
        check_range("logprobs", fields.logprobs or 0)
        if fields.prompt_logprobs is None:
            shared.sampling.prompt_logprobs, aliases["prompt_logprobs"] = fields.logprobs or 0, "logprobs"
    prompts = _split_prompts(fields.prompt)
    requests = [shared, *(inference_pb2.GenerateRequest() for _ in prompts[1:])]
    for request, prompt in zip(requests, prompts, strict=True):
        set_field(request, "prompt" if isinstance(prompt, str) else "token_ids", prompt, "prompt")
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
        set_field(request.chat, "tool_choice", fields.tool_choice)
    set_field(request.chat, "parallel_tool_calls", fields.parallel_tool_calls)
    check_range("top_logprobs", top := fields.top_logprobs or 0)
    if fields.logprobs:
        aliases["logprobs"] = "top_logprobs"
        set_field(request.sampling, "logprobs", top, "top_logprobs")
    elif top:
        raise RequestError("top_logprobs", "it needs logprobs to be true")
    if fields.max_completion_tokens is not None:
        if fields.max_tokens is not None:
            check_range("max_tokens", fields.max_tokens)
        aliases["max_tokens"] = "max_completion_tokens"
        set_field(request.sampling, "max_tokens", fields.max_completion_tokens, "max_completion_tokens")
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
    set_field(request, "add_special_tokens", fields.add_special_tokens)
    _parse_conversation(fields, request)
    return request, bool(fields.return_token_strs)


def parse_detokenize(body: Any, ignored: IgnoredFields) -> inference_pb2.DetokenizeRequest:
    fields = read(declared.DetokenizeRequest, body, ignored)
    request = inference_pb2.DetokenizeRequest(model=fields.model)
    set_field(request, "skip_special_tokens", fields.skip_special_tokens)
    set_field(request, "token_ids", fields.tokens, "tokens")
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
    if not fields.stream:
        fields.stream_options = None
    request = start_request(fields, aliases, _constraints(fields))
    for name in ("n", "add_special_tokens", "truncate_prompt_tokens"):
        set_field(request, name, getattr(fields, name))
    if (form := fields.response_format) and form.json_schema:
        request.sampling.structured_output.strict = bool(form.json_schema.strict)
    return request


def _constraints(fields: declared.GenerationFields) -> list[Constraint]:
    given: list[Constraint] = []
    if form := fields.response_format:
        if (form.type == "json_schema") != bool(form.json_schema):
            reason = "it needs the type json_schema" if form.json_schema else "it is missing"
            raise RequestError("response_format.json_schema", reason)
        if form.type == "json_object" and form.schema_ is not None:
            given.append(Constraint("response_format.schema", "json_schema", form.schema_))
        elif form.type != "text":
            value = form.json_schema.schema_ if form.json_schema else True
            given.append(Constraint("response_format", form.type, value))
    return given


def _parse_conversation(
    fields: declared.ChatRequest | declared.TokenizeRequest,
    request: inference_pb2.GenerateRequest | inference_pb2.TokenizeRequest,
) -> None:
    for index, message in enumerate(fields.messages or ()):
        parse_message(message, request.messages.add(), f"messages[{index}]")
    for function in (tool.function for tool in fields.tools or ()):
        schema = as_text(function.parameters)
        request.chat.tools.add(
            name=function.name, description=function.description, parameters=schema, strict=function.strict
        )
    if fields.messages or fields.add_generation_prompt is False:
        set_field(request.chat, "add_generation_prompt", fields.add_generation_prompt)
    if fields.messages:
        set_field(request.chat, "reasoning_effort", fields.reasoning_effort)
    set_field(request.chat, "continue_final_message", fields.continue_final_message)
    set_field(request.chat, "chat_template_kwargs", as_text(fields.chat_template_kwargs or None))


def parse_message(fields: declared.Message, message: common_pb2.Message, path: str) -> None:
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
    set_field(message, "name", fields.name)
    set_field(message, "tool_call_id", fields.tool_call_id)
    set_field(message, "reasoning", fields.reasoning or fields.reasoning_content or "\n".join(thoughts))
    called = fields.function_call  # Clients written in Go send an empty one when there is none.
    older = [declared.ToolCall(function=called)] if called and (called.name or called.arguments) else []
    for index, call in enumerate(fields.tool_calls or older):
        arguments = as_text(call.function.arguments)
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
