"""What two tokenizers must share to give the same ids and text."""

import hashlib
import json
from typing import Any


def fingerprint(tokenizer: Any) -> dict[str, str]:
    """A hash of each part, so that a router can say which one differs."""
    rules = json.loads(tokenizer.backend_tokenizer.to_str())
    parts = {
        "vocabulary": [rules.pop("model"), rules.pop("added_tokens")],
        "text rules": rules,  # Normalizing, splitting, adding BOS and decoding.
        "special tokens": tokenizer.special_tokens_map,
        "chat template": tokenizer.chat_template,
    }
    return {name: hashlib.sha256(json.dumps(part, sort_keys=True).encode()).hexdigest() for name, part in parts.items()}
