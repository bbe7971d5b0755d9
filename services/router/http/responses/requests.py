"""Translates the dialect's request bodies into the messages that a gRPC client would send.

It takes two steps, `parse_body` and `translate`, because what a body refers to is fetched from the store in between.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from msgspec import Raw
from msgspec.json import decode, encode

from ....common.errors import RequestError
from ....common.requests.limits import check_range
from ....protocol.inference_pb2 import GenerateRequest
from ..reading.declaration import read
from ..reading.ignored import IgnoredFields
from ..translation.conversation import Conversation, Part
from ..translation.names import Aliases
from ..translation.protobuf import as_text, set_field
from ..translation.sampling import Constraint, start_request
from . import declarations as declared
from .reasoning import text_of_reasoning
from .store import StoredItem
from .tools import TOOL_SEARCH, ToolName, Tools, function_name

_LOGPROBS, _ENCRYPTED_REASONING = "message.output_text.logprobs", "reasoning.encrypted_content"
_NO_WEB_SEARCH = "A request offers the tool web_search, which only OpenAI runs. The model is not told of it."
# A response repeats these fields of its request.
_REPEATED = {
    *("instructions", "previous_response_id", "store", "background", "max_output_tokens", "tool_choice", "reasoning"),
    *("parallel_tool_calls", "text", "truncation", "temperature", "top_p", "top_logprobs", "metadata"),
}


@dataclass(frozen=True)
class Body:
    fields: declared.ResponsesRequest
    items: Sequence[declared.Item]
    encoded_items: list[StoredItem]  # One for each of `items`.
    repeated: dict[str, Raw]  # The fields that the response repeats.

    @property
    def references(self) -> dict[int, str]:
        """The ids of stored items, by their places in `items`."""
        return {index: item.id for index, item in enumerate(self.items) if isinstance(item, declared.ItemReference)}


@dataclass(frozen=True)
class ParsedRequest:
    request: GenerateRequest
    aliases: Aliases
    tool_names: Mapping[str, ToolName]
    repeated: dict[str, Raw]
    history: Sequence[StoredItem] | None  # Everything before the response's output, or None if it is not to be stored.
    stream: bool
    background: bool
    truncates: bool
    packs_reasoning: bool
    timeout: float | None

    @property
    def held_bytes(self) -> int:
        """What is kept until the response ends, besides `request`."""
        return sum(map(len, self.repeated.values())) + sum(len(item.json) for item in self.history or ())


def parse_body(body: Any, ignored: IgnoredFields) -> Body:
    fields = read(declared.ResponsesRequest, body, ignored)
    if fields.input is None and not fields.previous_response_id:
        raise RequestError("input", "it is missing")
    if fields.background and not fields.store:
        raise RequestError("background", "it needs store to be true")
    offered = [tool for tool in fields.tools or () if not isinstance(tool, declared.WebSearch)]
    if len(offered) < len(fields.tools or ()):
        ignored.log_once(_NO_WEB_SEARCH)
    repeated = dict.fromkeys(sorted(_REPEATED)) | fields.model_dump(include=_REPEATED, by_alias=True, exclude_none=True)
    repeated["tools"] = [tool.model_dump(exclude_none=True) for tool in offered]

    items: Sequence[declared.Item]
    if isinstance(fields.input, str):
        items, given = (
            [declared.Message(role="user", content=fields.input)],
            [{"role": "user", "content": fields.input}],
        )
    else:
        items, given = fields.input or [], body.get("input") or []
    encoded = [StoredItem(encode(item)) for item in given]
    return Body(fields, items, encoded, {name: Raw(encode(value)) for name, value in repeated.items()})


def translate(
    body: Body, earlier: Sequence[StoredItem], referred: Mapping[int, StoredItem], ignored: IgnoredFields
) -> ParsedRequest:
    """`earlier` is the previous response with its history. `referred` has an item for each of the body's references."""
    fields, included = body.fields, body.fields.include or ()
    aliases = {"messages": "input", "max_tokens": "max_output_tokens", "logprobs": "top_logprobs"}
    request = _start_request(fields, aliases)
    if _LOGPROBS in included:
        set_field(request.sampling, "logprobs", fields.top_logprobs or 0, "top_logprobs")

    items = list(body.items)
    for index, item in zip(referred, _read_stored(list(referred.values()), ignored), strict=True):
        items[index] = item
    paths = [f"input[{index}]" for index in range(len(items))]
    items, paths = _read_stored(earlier, ignored) + items, ["previous_response_id"] * len(earlier) + paths
    if not items:
        raise RequestError("input", "it is empty")

    conversation, tools = Conversation(), Tools(fields.tools or ())
    if fields.instructions:
        conversation.add("system", [Part("text", fields.instructions)], "instructions")
    for item, path in zip(items, paths, strict=True):
        _add_item(item, path, conversation, tools)
    if not conversation.turns:
        raise RequestError("input", "it has no text")
    conversation.write(request.messages, aliases)
    tools.write(fields, request.chat, aliases)
    if isinstance(last := items[-1], declared.Message) and last.status in ("in_progress", "incomplete"):
        request.chat.continue_final_message = last.role == "assistant" and conversation.turns[-1].has_text

    own = (referred.get(index, item) for index, item in enumerate(body.encoded_items))
    return ParsedRequest(
        request=request,
        aliases=aliases,
        tool_names=tools.names,
        repeated=body.repeated,
        history=[*earlier, *own] if fields.store else None,
        stream=bool(fields.stream),
        background=fields.background,
        truncates=fields.truncation == "auto",
        packs_reasoning=_ENCRYPTED_REASONING in included,
        timeout=fields.timeout,
    )


def _start_request(fields: declared.ResponsesRequest, aliases: Aliases) -> GenerateRequest:
    form = fields.text.format
    if isinstance(form, declared.SchemaFormat):
        request = start_request(fields, aliases, [Constraint("text.format.schema", form.type, form.schema_)])
        request.sampling.structured_output.strict = bool(form.strict)
    else:
        constraint = Constraint("text.format", form.type, True if form.type == "json_object" else None)
        request = start_request(fields, aliases, [constraint])
    request.fit_limits = request.chat.fit_effort = True
    check_range("top_logprobs", fields.top_logprobs or 0)
    set_field(request.sampling, "max_tokens", fields.max_output_tokens, "max_output_tokens")
    set_field(request.chat, "reasoning_effort", fields.reasoning.effort)
    set_field(request.chat, "chat_template_kwargs", as_text(fields.chat_template_kwargs or None))
    return request


def _read_stored(items: Sequence[StoredItem], ignored: IgnoredFields) -> list[declared.Item]:
    return read(declared.StoredItems, {"input": [decode(item.json) for item in items]}, ignored).input if items else []


def _add_item(item: declared.Item, path: str, conversation: Conversation, tools: Tools) -> None:
    match item:
        case declared.Message():
            conversation.add(item.role, list(_parts_of(item.content)), path)
        case declared.Reasoning():
            conversation.add_reasoning(text_of_reasoning(item), path)
        case declared.FunctionCall():
            name = function_name(item.name, item.namespace)
            conversation.add_call(item.call_id, name, as_text(item.arguments) or "", path)
        case declared.CustomToolCall():
            name = function_name(item.name, item.namespace)
            conversation.add_call(item.call_id, name, encode({"input": item.input}).decode(), path)
        case declared.ToolSearchCall():
            conversation.add_call(item.call_id, TOOL_SEARCH, as_text(item.arguments) or "", path)
        case declared.CallOutput():
            conversation.add_result(item.call_id, list(_parts_of(item.output)), path)
        case declared.ToolSearchOutput():
            conversation.add_result(item.call_id, [Part("text", tools.load(item.tools, f"{path}.tools"))], path)
        case declared.AdditionalTools():
            conversation.add(item.role, [Part("text", tools.load(item.tools, f"{path}.tools"))], path)


def _parts_of(content: declared.Content) -> Iterator[Part]:
    for part in [content] if isinstance(content, str) else content:
        match part:
            case declared.Text(text=text) | declared.Refusal(refusal=text) | str(text):
                yield Part("text", text)
            case declared.Image():
                yield Part("image_url", part.image_url)
