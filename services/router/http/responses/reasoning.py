"""A reasoning item's `encrypted_content`, which is all that some clients send back of it.

This server shows its reasoning anyway, so the text is only encoded. Any router can then read it.
"""

import base64
import contextlib

from .declarations import Reasoning

_OURS = "tokenyard:"


def pack_reasoning(text: str) -> str:
    return _OURS + base64.b64encode(text.encode()).decode()


def text_of_reasoning(item: Reasoning) -> str:
    if item.content:
        return "\n".join(part.text for part in item.content)
    if item.encrypted_content and item.encrypted_content.startswith(_OURS):
        with contextlib.suppress(ValueError):
            return base64.b64decode(item.encrypted_content.removeprefix(_OURS)).decode()
    return "\n".join(part.text for part in item.summary or ())
