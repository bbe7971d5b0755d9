"""Reads the template that --chat-template gives."""

import json
import os
import re

from ...common.errors import Diagnosis, brief
from ...common.text_files import read_small_file


def read_template(given: str) -> str:
    """`given` is a path, or the template itself."""
    if re.search(r"\{[{%]", given) and not os.path.isfile(given):
        return given
    try:
        if not (text := _tidy(_unwrap(read_small_file(given)))):
            raise ValueError("it is empty")
        return text
    except (OSError, ValueError) as error:
        because = getattr(error, "strerror", None) or brief(error)
    fix = "give the path of a Jinja file in UTF-8, or the template itself"
    raise Diagnosis(f"cannot read --chat-template {given}", where="loading the tokenizer", because=because, fix=fix)


def _unwrap(text: str) -> str:
    """transformers also keeps templates in JSON files. Jinja would accept such a file, and print it as a prompt."""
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
    """Drop the invisible blanks after a tag and at either end, which Jinja would write into every prompt."""
    text = re.sub(r"(?m)(^|[%#}]\})[ \t]+$", r"\1", re.sub(r"\r\n?", "\n", text))
    text = text.lstrip() if text.lstrip().startswith("{") else text
    return text.rstrip() if text.rstrip().endswith(("%}", "#}")) else text
