"""A request of each kind, at its stated limits."""

import random
import string
from collections.abc import Iterator
from typing import Any, NamedTuple

from tests.support.pictures import noise, openai_turn
from tokenyard.common.requests import limits

CONTEXT = 16384
_COMPLETIONS, _CHAT = "/v1/completions", "/v1/chat/completions"
_HI = [{"role": "user", "content": "Hi"}]


class Heavy(NamedTuple):
    name: str
    path: str
    body: dict[str, Any]
    status: int = 200


def text_requests(vocab_size: int) -> Iterator[Heavy]:
    rng = random.Random(0)

    def words(count: int, length: int) -> list[str]:
        return ["".join(rng.choices(string.ascii_lowercase, k=length)) for _ in range(count)]

    def ids(count: int) -> list[int]:
        return rng.choices(range(100, vocab_size), k=count)

    many = {"prompt": "Oak", "n": limits.MAX_N, "max_tokens": 8, "ignore_eos": True}
    most = many | {"prompt": words(limits.MAX_CHOICES // limits.MAX_N, 4)}
    yield Heavy("short bad words", _COMPLETIONS, many | {"bad_words": words(limits.MAX_BAD_WORDS, 10)})
    yield Heavy(
        "long bad words", _COMPLETIONS, most | {"bad_words": words(limits.MAX_BAD_WORDS, limits.MAX_BAD_WORD_LENGTH)}
    )
    yield Heavy("allowed ids", _COMPLETIONS, most | {"allowed_token_ids": list(range(vocab_size))})
    biases = dict.fromkeys(map(str, range(min(limits.MAX_LOGIT_BIASES, vocab_size))), 1)
    yield Heavy("biases and stop ids", _COMPLETIONS, most | {"logit_bias": biases, "stop_token_ids": ids(1024)})
    yield Heavy("stop strings", _COMPLETIONS, most | {"stop": words(limits.MAX_STOP_STRINGS, limits.MAX_STOP_LENGTH)})
    yield Heavy("logprobs", _COMPLETIONS, many | {"logprobs": 20, "max_tokens": 200})
    yield Heavy("streamed logprobs", _COMPLETIONS, most | {"logprobs": 20, "stream": True})
    scored = {"echo": True, "logprobs": 20, "max_tokens": 1}
    yield Heavy(
        "echo, many choices", _COMPLETIONS, many | scored | {"prompt": ids(limits.MAX_PROMPT_LOGPROBS // 21 // 128)}
    )
    yield Heavy("echo, long prompt", _COMPLETIONS, scored | {"prompt": ids(CONTEXT - 1), "n": 3})
    yield Heavy("long prompt, many choices", _COMPLETIONS, many | {"prompt": ids(CONTEXT - 8), "echo": True})
    prompts = [ids(2000)] * limits.MAX_CHOICES
    yield Heavy("many prompts", _COMPLETIONS, {"prompt": prompts, "max_tokens": 1})
    labels = {"user": "u" * (4 << 20), "metadata": {"numbers": [1000] * (limits.MAX_JSON_ITEMS - 100)}}
    yield Heavy("labels", _COMPLETIONS, {"prompt": "Oak"} | labels)
    yield Heavy("unknown fields", _COMPLETIONS, {"prompt": "Oak"} | dict.fromkeys(words(130_000, 8), 1))
    yield Heavy("too long a text", _COMPLETIONS, {"prompt": "oak " * (limits.MAX_TEXT_BYTES // 4 - 100)}, 400)
    turns = [
        {"role": ("user", "assistant")[n % 2], "content": word} for n, word in enumerate(words(limits.MAX_MESSAGES, 8))
    ]
    yield Heavy("messages", "/tokenize", {"messages": turns})
    yield Heavy("tokenize", "/tokenize", {"prompt": "1" * (limits.MAX_TOKENIZE_TOKENS - 1), "return_token_strs": True})
    yield Heavy("detokenize", "/detokenize", {"tokens": ids(limits.MAX_TOKENIZE_TOKENS)})

    def schema(properties: int) -> dict[str, Any]:
        return {"type": "object", "properties": {word: {"type": "string"} for word in words(properties, 8)}}

    chat = {"messages": _HI, "n": limits.MAX_N, "max_tokens": 24}
    tools = [
        {"type": "function", "function": {"name": name, "parameters": schema(3)}} for name in words(limits.MAX_TOOLS, 8)
    ]
    yield Heavy("tools", _CHAT, chat | {"tools": tools, "tool_choice": "required", "truncate_prompt_tokens": 100})
    yield Heavy("optional properties", _CHAT, chat | {"guided_json": schema(600)})
    yield Heavy("choices", _CHAT, chat | {"guided_choice": words(5000, 100)})
    yield Heavy("regex", _CHAT, chat | {"guided_regex": r"([^\n]{1,80}\n?){1,5}"})


def image_requests() -> Iterator[Heavy]:
    photos = [noise(1440, 1440, seed=seed) for seed in range(10)]
    yield Heavy("images", _CHAT, {"messages": [openai_turn(*photos)], "max_tokens": 1})
