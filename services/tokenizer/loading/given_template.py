"""What --chat-template names."""

import codecs
import json
import os
import re

from ...common.errors import Diagnosis, brief

_MOST_BYTES = 1 << 20


def read_template(given: str) -> str:
    """A file's text, or the template itself."""
    if re.search(r"\{[{%]", given) and not os.path.isfile(given):
        return given
    try:
        with open(os.path.expanduser(given), "rb") as file:
            raw = file.read(_MOST_BYTES + 1)
        if len(raw) > _MOST_BYTES:
            raise ValueError("it is over 1 MiB")
        if not (text := _tidy(_unwrap(decode_text(raw)))):
            raise ValueError("it is empty")
        return text
    except (OSError, ValueError) as error:
        because = getattr(error, "strerror", None) or brief(error)
    fix = "give the path of a Jinja file in UTF-8, or the template itself"
    raise Diagnosis(f"cannot read --chat-template {given}", where="loading the tokenizer", because=because, fix=fix)


def decode_text(raw: bytes) -> str:
    return raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")


def _unwrap(text: str) -> str:
    """transformers also keeps templates in JSON files, which are valid Jinja as they stand."""
    if not re.match(r'\s*\{\s*"', text):
        return text
    try:
        template = json.loads(text).get("chat_template")
    except json.JSONDecodeError:
        if '"chat_template"' in text:
            raise
        return text
    if not isinstance(template, str):
        raise ValueError('it is JSON with no "chat_template" text')
    return template


def _tidy(text: str) -> str:
    """Jinja would write into every prompt the blanks that an editor hides after a tag, and at either end."""
    text = re.sub(r"(?m)(^|[%#}]\})[ \t]+$", r"\1", re.sub(r"\r\n?", "\n", text))
    text = text.lstrip() if text.lstrip().startswith("{") else text
    return text.rstrip() if text.rstrip().endswith(("%}", "#}")) else text
