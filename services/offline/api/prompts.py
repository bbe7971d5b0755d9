"""The forms in which vLLM takes prompts and conversations, and the fields of a request that each one stands for."""

import base64
import io
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NotRequired, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: Sequence[int]
    prompt: NotRequired[str]  # It is only handed back in the result.
    cache_salt: NotRequired[str]


Prompt = str | Sequence[int] | TextPrompt | TokensPrompt
Conversation = Sequence[Mapping[str, Any]]


def list_prompts(prompts: Prompt | Iterable[Prompt]) -> list[dict[str, Any]]:
    """Each prompt as a dictionary, with `prompt`, `prompt_token_ids` or both."""
    given: list[Any] = [prompts] if isinstance(prompts, str | bytes | Mapping) else list(prompts)
    if given and all(isinstance(each, numbers.Integral) for each in given):
        given = [given]
    return [_read_prompt(f"prompts[{index}]", each) for index, each in enumerate(given)]


def list_conversations(messages: Conversation | Iterable[Conversation]) -> list[list[Any]]:
    if isinstance(messages, str | Mapping):
        raise TypeError(f"messages: give a list of messages, or a list of such lists, not {type(messages).__name__}")
    given: list[Any] = list(messages)
    conversations = given if all(isinstance(each, list | tuple) for each in given) else [given]
    return [[_read_message(message) for message in conversation] for conversation in conversations]


def for_each(name: str, given: object, count: int) -> Sequence[Any]:
    """One value stands for every prompt, and a list has one for each."""
    if not isinstance(given, Sequence):
        return [given] * count
    if len(given) != count:
        raise ValueError(f"{name}: it has {len(given)} entries, for {count} prompt{'s' * (count != 1)}")
    return given


def _read_prompt(name: str, prompt: Any) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, bytes) or not isinstance(prompt, Iterable):
        raise TypeError(f"{name}: give a text, token ids or a dictionary, not {type(prompt).__name__}")
    fields = dict(prompt) if isinstance(prompt, Mapping) else {"prompt_token_ids": prompt}
    fields = {key: value for key, value in fields.items() if value is not None}
    if fields.pop("multi_modal_data", None):
        raise ValueError(f"{name}: multi_modal_data is not supported; put the images in a message, and call `chat`")
    if "role" in fields:
        raise ValueError(f"{name}: it is a message, so call `chat`")
    if unknown := fields.keys() - TokensPrompt.__annotations__.keys():
        raise ValueError(f"{name}: {min(unknown)} is not supported; give prompt or prompt_token_ids")
    if "prompt_token_ids" in fields:
        ids = fields["prompt_token_ids"]
        ids = ids.tolist() if hasattr(ids, "tolist") else list(ids)
        if not all(isinstance(token, numbers.Integral) for token in ids):
            raise TypeError(f"{name}: token ids must be whole numbers; for a list of messages, call `chat`")
        fields["prompt_token_ids"] = [int(token) for token in ids]
    elif not isinstance(fields.get("prompt"), str):
        raise TypeError(f"{name}: give a text as prompt, or give prompt_token_ids")
    return fields


def _read_message(message: Any) -> Any:
    """The router reads messages. Only PIL images must be turned into something that JSON can carry."""
    match message:
        case {"content": [*parts]}:
            return {**message, "content": [_read_part(part) for part in parts]}
    return message


def _read_part(part: Any) -> Any:
    if not (isinstance(part, Mapping) and "image_pil" in part):
        return part
    image, file = part["image_pil"], io.BytesIO()
    image.convert("RGBA" if image.has_transparency_data else "RGB").save(file, "PNG", compress_level=1)
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
