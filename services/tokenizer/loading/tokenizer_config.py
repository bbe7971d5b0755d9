"""Reads what the files beside tokenizer.json add to it: special tokens, added tokens and chat templates."""

import re
from collections.abc import Container
from typing import Any

from tokenizers import AddedToken

from ...common.sources import FolderSource, ModelSource
from .files import TOKENIZER_CONFIG

USUAL_ROLES = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_NAMED_TEMPLATES = "additional_chat_templates"


def read_tokenizer_config(source: ModelSource, added_ids: Container[int]) -> dict[str, Any]:
    """Arguments for transformers' `TokenizersBackend`. `added_ids` are those of tokenizer.json's own added tokens."""
    config = source.read_json(TOKENIZER_CONFIG) or {}
    if "added_tokens_decoder" in config:
        named, unnamed = _special_tokens(config)
        added = {int(index): AddedToken(**token) for index, token in config["added_tokens_decoder"].items()}
    else:  # Before that key existed, two more files held the same facts.
        named, unnamed = _special_tokens(config, source.read_json("special_tokens_map.json") or {})
        special = set(map(str, [*named.values(), *unnamed]))
        added = {
            index: AddedToken(text, normalized=text not in special, special=text in special)
            for text, index in (source.read_json("added_tokens.json") or {}).items()
            if index not in added_ids
        }
    return {role: named.pop(role, None) for role in USUAL_ROLES} | {
        "model_specific_special_tokens": named,
        "extra_special_tokens": unnamed,
        "added_tokens_decoder": added,
        "split_special_tokens": config.get("split_special_tokens", False),
        "chat_template": _template_files(source) or config.get("chat_template"),
    }


def _special_tokens(*files: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """The tokens that have a role, such as `eos_token`, by role, and a list of the others."""
    named, unnamed = dict[str, Any](), list[Any]()
    for values in files:
        named |= values.get("model_specific_special_tokens") or {}
        # add_bos_token and add_eos_token are switches. The post-processor in tokenizer.json decides that instead.
        named |= {key: each for key, each in values.items() if key.endswith("_token") and not isinstance(each, bool)}
        extra = values.get("extra_special_tokens") or []  # It is an object in transformers 4, and a list in 5.
        if isinstance(extra, dict):
            named |= extra
        else:
            unnamed += extra
        unnamed = unnamed or list(values.get("additional_special_tokens") or [])
    return {role: _token(each) for role, each in named.items() if each is not None}, list(map(_token, unnamed))


def _token(saved: Any) -> Any:
    """A token is saved as its text, or as an object with its options."""
    if not isinstance(saved, dict):
        return saved
    options: dict[str, Any] = {key: value for key, value in saved.items() if key not in ("__type", "special")}
    return AddedToken(**options, special=True)


def _template_files(source: ModelSource) -> str | dict[str, str]:
    """One template, or several by name. Each is the text that a file opened in text mode gives."""
    filenames = {"default": "chat_template.jinja"}
    if isinstance(source, FolderSource):
        paths = (source.folder / _NAMED_TEMPLATES).glob("*.jinja")
        filenames |= {path.stem: f"{_NAMED_TEMPLATES}/{path.name}" for path in paths}
    texts = {name: source.read_text(filename) for name, filename in filenames.items()}
    templates = {name: re.sub(r"\r\n?", "\n", text) for name, text in texts.items() if text is not None}
    return templates["default"] if templates.keys() == {"default"} else templates
