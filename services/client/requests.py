"""Turns Python values, shaped as in OpenAI's API, into the protocol's messages."""

import json
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, TypeVar

from ..protocol.common_pb2 import ChatOptions, ContentPart, Message, Sampling, StructuredOutput, Tool, ToolCall
from ..protocol.inference_pb2 import (
    ClassifyRequest,
    EmbedRequest,
    GenerateRequest,
    GenerateResponse,
    ScoreRequest,
    TokenizeRequest,
)
from .errors import blaming

Json = Mapping[str, Any]
Conversation = Sequence[Json | GenerateResponse]
Prompt = str | Sequence[int] | Conversation
Inputs = str | Sequence[int] | Sequence[Prompt]
Texts = str | Sequence[str]
R = TypeVar("R", GenerateRequest, TokenizeRequest)
P = TypeVar("P", EmbedRequest, ScoreRequest, ClassifyRequest)


class PromptOptions(TypedDict, total=False):
    add_special_tokens: bool | None
    tools: Sequence[Json] | None
    tool_choice: Literal["none", "auto", "required"] | None
    tool_name: str | None
    parallel_tool_calls: bool | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    chat_template_kwargs: Json | None
    reasoning_effort: str | None
    fit_effort: bool | None


class Options(PromptOptions, total=False):
    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    seed: int | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    allowed_token_ids: Sequence[int] | None
    bad_words: Sequence[str] | None
    stop: Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    include_stop_str_in_output: bool | None
    skip_special_tokens: bool | None
    logprobs: int | None
    prompt_logprobs: int | None
    json_object: bool | None
    json_schema: Json | None
    strict: bool | None
    regex: str | None
    choice: Sequence[str] | None
    grammar: str | None
    thinking_token_budget: int | None
    truncate_prompt_tokens: int | None
    fit_limits: bool | None
    priority: int | None
    cache_salt: str | None


class PoolingOptions(TypedDict, total=False):
    add_special_tokens: bool | None
    truncate_prompt_tokens: int | None
    truncation_side: Literal["left", "right"] | None
    use_activation: bool | None
    priority: int | None
    cache_salt: str | None


class ScoreOptions(PoolingOptions, total=False):
    instruction: str | None
    max_tokens_per_query: int | None
    max_tokens_per_doc: int | None


def make_pooling_request(kind: type[P], model: str, options: Json, **fields: Any) -> P:
    """`inputs` is a text, token ids or a list of prompts. `queries` and `documents` are each one text or a list."""
    request = kind(model=model)
    if unknown := options.keys() - (ScoreOptions if kind is ScoreRequest else PoolingOptions).__optional_keys__:
        raise TypeError(f"there is no option {min(unknown)!r}")
    for name, value in {**fields, **options}.items():
        with blaming(name):
            if name in ("inputs", "queries", "documents"):
                value = [value] if isinstance(value, str) else list(value)
            if name == "inputs":
                value = [value] if value and isinstance(value[0], int) else value
                value = [{"text": each} if isinstance(each, str) else _prompt_field(each) for each in value]
            if value is not None:
                own = _option_field(name, value) if name in PoolingOptions.__optional_keys__ else None
                request.MergeFrom(kind(**({"options": own} if own else {name: value})))
    return request


def make_request(kind: type[R], model: str, prompt: Prompt, options: Json, n: int | None = None) -> R:
    if unknown := options.keys() - (Options if kind is GenerateRequest else PromptOptions).__optional_keys__:
        raise TypeError(f"there is no option {min(unknown)!r}")
    request, constraints = kind(model=model), []
    with blaming("prompt"):
        request.MergeFrom(kind(**_prompt_field(prompt)))
    for name, value in {**options, "n": n}.items():
        if value is None or (name == "json_object" and value is False):
            continue
        with blaming(name):
            if name in StructuredOutput.DESCRIPTOR.fields_by_name and name != "strict":
                constraints.append(name)
                if len(constraints) > 1:
                    raise ValueError(f"it cannot be given with {constraints[0]}")
            request.MergeFrom(kind(**_option_field(name, value)))
    return request


def _prompt_field(prompt: Any) -> Json:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, bytes | bytearray | Mapping):
        raise TypeError(f"give a text, a list of token ids or a list of messages, not {type(prompt).__name__}")
    if not (items := list(prompt)):
        raise ValueError("it is empty")
    if all(isinstance(item, numbers.Integral) for item in items):
        return {"token_ids": items}
    return {"messages": [_message(index, item) for index, item in enumerate(items)]}


def _option_field(name: str, value: Any) -> Json:
    if name in ("allowed_token_ids", "cache_salt") and len(value) == 0:
        raise ValueError("it is empty, which the protocol would take for no restriction at all")
    if name in ("stop", "bad_words", "choice") and isinstance(value, str):
        value = [value]  # Otherwise each character would be an item.
    elif name in ("json_schema", "chat_template_kwargs"):
        value = _json_text(value)
    elif name == "tools":
        value = [_tool(**tool.get("function", tool)) for tool in value]
    if name in StructuredOutput.DESCRIPTOR.fields_by_name:
        return {"sampling": {"structured_output": {name: {"texts": value} if name == "choice" else value}}}
    if name in Sampling.DESCRIPTOR.fields_by_name:
        return {"sampling": {name: value}}
    return {"chat": {name: value}} if name in ChatOptions.DESCRIPTOR.fields_by_name else {name: value}


def _tool(parameters: Json | None = None, **fields: Any) -> Tool:
    return Tool(parameters=_json_text(parameters) if parameters else "", **fields)


def _message(index: int, given: Any) -> Message:
    if isinstance(given, GenerateResponse):
        return Message(role="assistant", content=given.text, reasoning=given.reasoning, tool_calls=given.tool_calls)
    with blaming(f"messages[{index}]"):
        if not isinstance(given, Mapping):
            raise TypeError(f"give a dictionary or an answer, not {type(given).__name__}")
        fields = {name: value for name, value in given.items() if value is not None}
        if older := fields.pop("reasoning_content", None):  # The HTTP API's answers have both names.
            fields.setdefault("reasoning", older)
        if isinstance(fields.get("content"), bytes):
            fields["content"] = [fields["content"]]
        if not isinstance(fields.get("content", ""), str):
            fields["parts"] = [_part(part) for part in fields.pop("content")]
        fields["tool_calls"] = [_call(*each) for each in enumerate(fields.get("tool_calls", ()))]
        return Message(**fields)


def _part(part: str | bytes | Json) -> ContentPart:
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return ContentPart(text=text)
        case bytes():
            return ContentPart(image=part)
        case {"type": "image_url", "image_url": str(url) | {"url": str(url)}}:
            return ContentPart(image_url=url)
    raise TypeError("a part of its content must be a text, an image's bytes, or a part of type text or image_url")


def _call(index: int, call: Json) -> ToolCall:
    function = call.get("function", call)
    return ToolCall(index=index, id=call.get("id"), name=function["name"], arguments=_json_text(function["arguments"]))


def _json_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)
