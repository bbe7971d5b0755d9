"""Hashes everything that two tokenizers must share to give the same ids and text."""

import hashlib
import json
from typing import Any

from ...common.settings.tokenizer import TokenizerSettings
from .kimi import DECLARATIONS, kimi_tools_of


def fingerprint(tokenizer: Any) -> dict[str, str]:
    """A hash of each part, so that a router can say which one differs."""
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    parts = {
        "vocabulary": [rules.pop("model"), rules.pop("added_tokens")],
        "text rules": rules,  # Normalizing, splitting, adding BOS and decoding.
        "special tokens": tokenizer.special_tokens_map,
        "chat template": tokenizer.chat_template,
    }
    if (tools := kimi_tools_of(tokenizer)) and tools.writes_typescript:
        parts["chat template"] = [tokenizer.chat_template, DECLARATIONS]
    return {name: _digest(part) for name, part in parts.items()}


def with_settings(parts: dict[str, str], settings: TokenizerSettings) -> dict[str, str]:
    variables = json.loads(settings.default_chat_template_kwargs or "{}")
    return parts | {
        "chat template": _digest([parts["chat template"], variables, settings.enable_auto_tool_choice]),
        "parsers": _digest([settings.tool_call_parser, settings.reasoning_parser]),
    }


def _digest(part: object) -> str:
    return hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest()
