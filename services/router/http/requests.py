"""From a JSON body to a GenerateRequest. Null means absent, and no field is accepted only to be ignored."""

import difflib
from dataclasses import dataclass
from typing import Any

import msgspec

from ...common.errors import RequestError, quoted
from ...common.request_limits import MAX_MESSAGES, MAX_TOP_LOGPROBS, check_count, check_range
from ...protocol import common_pb2, inference_pb2
from .body import decode_json

_LONGEST_TIMEOUT = 86400
# Fields that have the same name and type in the Sampling message.
_SAMPLING: dict[str, Any] = {
    **dict.fromkeys(("max_tokens", "seed", "top_k"), int),
    **dict.fromkeys(("temperature", "top_p", "min_p"), float),
    **dict.fromkeys(("presence_penalty", "frequency_penalty", "repetition_penalty"), float),
    **dict.fromkeys(("ignore_eos", "skip_special_tokens", "include_stop_str_in_output"), bool),
    **dict.fromkeys(("stop_token_ids", "allowed_token_ids"), list[int]),
    "logit_bias": dict[int, float],
}
# Labels for the caller's own books, which ask nothing of the answer.
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key")
# Fields of OpenAI's or vLLM's that we lack, each with the values at which it asks for nothing.
_LACKING: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("n", "best_of", "length_penalty"), (1,)),
    **dict.fromkeys(("echo", "store", "use_beam_search", "continue_final_message"), (False,)),
    "min_tokens": (0,),
    **dict.fromkeys(("tools", "functions", "bad_words", "documents"), ([],)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("chat_template_kwargs", "structured_outputs"), ({},)),
    **dict.fromkeys(("prompt_logprobs", "truncate_prompt_tokens", "chat_template", "reasoning_effort"), ()),
    **dict.fromkeys(("audio", "moderation", "prediction", "web_search_options"), ()),
    "service_tier": ("auto", "default"),
    "verbosity": ("medium",),
    "prompt_cache_retention": ("in_memory", "in-memory"),
    "prompt_cache_options": ({}, {"mode": "implicit"}),
    "parallel_tool_calls": (True, False),
    "add_generation_prompt": (True,),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "suffix": ("",),
}
_LACKING_IN_A_MESSAGE: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("tool_calls", "annotations"), ([],)),
    **dict.fromkeys(("tool_call_id", "function_call", "audio"), ()),
    "refusal": ("",),
}


@dataclass(frozen=True)
class HttpRequest:
    generate: inference_pb2.GenerateRequest
    stream: bool
    include_usage: bool
    return_token_ids: bool
    timeout: float | None
    spellings: dict[str, str]  # What this client called a field of `generate`, where the names differ.


class _Fields:
    """A JSON object that is taken apart key by key, so that what is left over can be refused."""

    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise RequestError(path or "body", "it must be a JSON object")
        self._values = {key: item for key, item in value.items() if item is not None}
        self._prefix = f"{path}." if path else ""
        self._known: list[str] = []

    def __len__(self) -> int:
        return len(self._values)

    def take(self, key: str, kind: Any = Any, required: bool = False) -> Any:
        self._known.append(key)
        value = self._values.pop(key, None)
        if required and value in (None, "", []):
            raise RequestError(self._prefix + key, "it is missing" if value is None else "it is empty")
        return None if value is None else _convert(self._prefix + key, value, kind)

    def refuse_the_rest(self, lacking: dict[str, tuple[Any, ...]]) -> None:
        for key, value in self._values.items():
            if key not in lacking:
                close = difflib.get_close_matches(key[:80], self._known, 1)
                raise RequestError(
                    self._prefix + key[:80], "unknown field" + "".join(f"; did you mean {c}?" for c in close)
                )
            if value not in lacking[key]:
                harmless = "".join(f" or give {msgspec.json.encode(each).decode()}" for each in lacking[key][:1])
                raise RequestError(self._prefix + key, f"Tokenyard does not support this; leave it out{harmless}")


def parse_completion(body: bytes) -> HttpRequest:
    fields, request = _Fields(decode_json(body)), inference_pb2.GenerateRequest()
    prompt = fields.take("prompt", str | list[Any], required=True)
    if isinstance(prompt, list) and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise RequestError("prompt", f"it holds {len(prompt)} prompts; send one in each request")
        prompt = _Fields({"prompt": prompt[0]}).take("prompt", required=True)
    if isinstance(prompt, str):
        request.prompt = prompt
    else:
        _set(request, "token_ids", _convert("prompt", prompt, list[int]), "prompt")
    _set(request.sampling, "logprobs", fields.take("logprobs", int))
    return _parse_shared(fields, request, {"token_ids": "prompt"})


def parse_chat(body: bytes) -> HttpRequest:
    fields, request = _Fields(decode_json(body)), inference_pb2.GenerateRequest()
    messages = fields.take("messages", list[Any], required=True)
    check_count("messages", messages, MAX_MESSAGES)
    for index, message in enumerate(messages):
        request.messages.append(_parse_message(message, f"messages[{index}]"))
    top = fields.take("top_logprobs", int)
    if top is not None and not 0 <= top <= MAX_TOP_LOGPROBS:
        raise RequestError("top_logprobs", f"it must be from 0 to {MAX_TOP_LOGPROBS}, not {quoted(top)}")
    if fields.take("logprobs", bool):
        request.sampling.logprobs = top or 0
    elif top:
        raise RequestError("top_logprobs", "it needs logprobs to be true")
    limit = fields.take("max_completion_tokens", int)
    parsed = _parse_shared(fields, request, {} if limit is None else {"max_tokens": "max_completion_tokens"})
    if request.sampling.HasField("max_tokens"):
        check_range("max_tokens", request.sampling.max_tokens)
    _set(request.sampling, "max_tokens", limit, "max_completion_tokens")  # The newer name wins.
    return parsed


def _parse_shared(fields: _Fields, request: inference_pb2.GenerateRequest, spellings: dict[str, str]) -> HttpRequest:
    _set(request, "model", fields.take("model", str))
    _set(request, "add_special_tokens", fields.take("add_special_tokens", bool))
    _set(request, "priority", fields.take("priority", int))
    if (salt := fields.take("cache_salt", str)) == "":
        raise RequestError("cache_salt", "it is empty, which would keep nothing apart")
    _set(request, "cache_salt", salt)
    if (timeout := fields.take("timeout", float)) is not None and not 0 < timeout <= _LONGEST_TIMEOUT:
        raise RequestError("timeout", f"it must be above 0 and at most {_LONGEST_TIMEOUT} seconds, not {timeout:g}")
    for name, kind in _SAMPLING.items():
        value = fields.take(name, kind)
        if name == "allowed_token_ids" and value == []:
            raise RequestError(name, "it is empty, which allows no answer")
        _set(request.sampling, name, value)
    stop = fields.take("stop", str | list[str])
    _set(request.sampling, "stop", [stop] if isinstance(stop, str) else stop)
    options = _Fields(fields.take("stream_options", dict) or {}, "stream_options")
    stream = bool(fields.take("stream", bool))
    if options and not stream:
        raise RequestError("stream_options", "it needs stream to be true")
    parsed = HttpRequest(
        generate=request,
        stream=stream,
        include_usage=bool(options.take("include_usage", bool)),
        return_token_ids=bool(fields.take("return_token_ids", bool)),
        timeout=timeout,
        spellings=spellings,
    )
    for label in _LABELS:
        fields.take(label)
    options.refuse_the_rest({"continuous_usage_stats": (False,), "include_obfuscation": (False,)})
    fields.refuse_the_rest(_LACKING)
    return parsed


def _parse_message(value: Any, path: str) -> common_pb2.Message:
    fields = _Fields(value, path)
    role, name = fields.take("role", str, required=True), fields.take("name", str)
    content = fields.take("content", str | list[Any])
    fields.refuse_the_rest(_LACKING_IN_A_MESSAGE)
    if content is None and role != "assistant":
        raise RequestError(f"{path}.content", "it is missing")
    if isinstance(content, list):
        content = "\n".join(_parse_part(part, f"{path}.content[{index}]") for index, part in enumerate(content))
    return common_pb2.Message(role=role, content=content, name=name)


def _parse_part(value: Any, path: str) -> str:
    fields = _Fields(value, path)
    if (kind := fields.take("type", str, required=True)) != "text":
        raise RequestError(f"{path}.type", f"this model reads only text, not {quoted(kind)}")
    if (text := fields.take("text", str)) is None:
        raise RequestError(f"{path}.text", "it is missing")
    fields.refuse_the_rest({"prompt_cache_breakpoint": ()})
    return str(text)


def _convert(path: str, value: Any, kind: Any) -> Any:
    try:
        return msgspec.convert(value, kind, str_keys=True)
    except (msgspec.ValidationError, OverflowError) as error:
        raise RequestError(path, str(error).replace("Expected", "expected").replace("`$", f"`{path}")) from None


def _set(message: Any, name: str, value: Any, spelling: str = "") -> None:
    try:
        if isinstance(value, list):
            getattr(message, name).extend(value)
        elif isinstance(value, dict):
            getattr(message, name).update(value)
        elif value is not None:
            setattr(message, name, value)
    except (ValueError, OverflowError):
        raise RequestError(spelling or name, "it holds a number that is out of range") from None
