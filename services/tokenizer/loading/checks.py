"""Checks that a loaded tokenizer fits its model, and that its chat template works."""

import contextlib
from typing import Any

import jinja2

from ...common.errors import Diagnosis, as_notice, brief
from ...common.lifecycle.reporter import Reporter
from ...common.settings.tokenizer import TokenizerSettings
from ...common.sources import CONFIGS, ModelSource, open_source
from .kimi import DECLARATIONS, kimi_tools_of
from .mistral import MistralTokenizer

_WHERE = "checking the tokenizer"
_GREETING = "Hello"


def check_tokenizer(
    model: str, source: ModelSource, tokenizer: Any, settings: TokenizerSettings, reporter: Reporter
) -> None:
    """`source` holds the tokenizer's files, and may differ from the model's."""
    rows = None
    with contextlib.suppress(Diagnosis):  # The worker says what is wrong with the model, which may be out of our reach.
        rows = _embedding_rows(source if source.name == model else open_source(model, reporter, settings), settings)
    warnings = [_check_fit(tokenizer, rows, source.name) if rows else None]
    if not isinstance(tokenizer, MistralTokenizer):
        warnings += [_check_templates(tokenizer, settings), _check_kimis_tools(tokenizer)]
    for warning in filter(None, warnings):
        reporter.notice(as_notice(warning.message), "warning")


def _embedding_rows(source: ModelSource, settings: TokenizerSettings) -> int | None:
    config = next(filter(None, (source.read_config(name, settings.hf_overrides) for name in CONFIGS)), {})
    rows = (text if isinstance(text := config.get("text_config"), dict) else config).get("vocab_size")
    return rows if type(rows) is int else None


def _check_fit(tokenizer: Any, rows: int, name: str) -> Diagnosis | None:
    """Some published tokenizers have a few added tokens that their model lacks, and most embeddings have spare rows."""
    ordinary = tokenizer.size if isinstance(tokenizer, MistralTokenizer) else tokenizer.vocab_size
    total = ordinary if isinstance(tokenizer, MistralTokenizer) else len(tokenizer)
    because = f"that of {name} has {total:,} tokens, and the model's vocab_size is {rows:,}"
    fix = "give the model's own tokenizer, in its folder or with --tokenizer"
    if ordinary > rows:
        raise Diagnosis("the tokenizer does not fit the model", where=_WHERE, because=because, fix=fix)
    if total < rows * 3 // 4:
        return Diagnosis("the tokenizer may be another model's", where=_WHERE, because=because, fix=fix)
    return None


def _check_kimis_tools(tokenizer: Any) -> Diagnosis | None:
    if not ((tools := kimi_tools_of(tokenizer)) and tools.lacks_trust):
        return None
    return Diagnosis(
        "tools will be described in JSON, and the model was trained on TypeScript",
        where=_WHERE,
        because=f"the code that writes that is in the model's {DECLARATIONS}.py",
        fix="read that file, and add --trust-remote-code if you would run it yourself",
    )


def _check_templates(tokenizer: Any, settings: TokenizerSettings) -> Diagnosis | None:
    templates = tokenizer.chat_template
    if not templates:
        because = "neither chat_template.jinja nor tokenizer_config.json has one, as is usual for a base model"
        fix = "give one with --chat-template, or serve the model's instruction-tuned version"
        if settings.tool_call_parser or settings.reasoning_parser or settings.default_chat_template_kwargs:
            error = "the flags for chats need a chat template"
            raise Diagnosis(error, where=_WHERE, because=because, fix=fix)
        if tokenizer.cls_token and tokenizer.mask_token:  # An encoder's, of which nobody expects a chat.
            return None
        return Diagnosis("chats will be refused for want of a chat template", where=_WHERE, because=because, fix=fix)
    found = [
        _try(tokenizer, each, settings) for each in (templates.values() if isinstance(templates, dict) else [templates])
    ]
    return None if None in found else found[0]


def _try(tokenizer: Any, template: str, settings: TokenizerSettings) -> Diagnosis | None:
    """Render a greeting. A template that raises on purpose may just want another kind of chat, so it gets a warning."""
    fix = "correct it, or " + (
        "leave out --chat-template" if settings.chat_template else "give another with --chat-template"
    )
    failures: list[Exception] = []
    for content in (_GREETING, [{"type": "text", "text": _GREETING}]):
        try:
            turns = [{"role": "user", "content": content}]
            text = tokenizer.apply_chat_template(
                turns, chat_template=template, tokenize=False, add_generation_prompt=True
            )
        except jinja2.TemplateSyntaxError as error:
            because = f"{error.message}, at line {error.lineno}"
            raise Diagnosis("the chat template is broken", where=_WHERE, because=because, fix=fix) from None
        except Exception as error:  # A template is a program, and may raise anything.
            failures.append(error)
        else:
            if _GREETING in text:
                return None
    because = f"{type(failures[0]).__name__}: {brief(failures[0])}" if failures else "it leaves the message out"
    if isinstance(tokenizer.chat_template, dict) or any(type(each) is jinja2.TemplateError for each in failures):
        return Diagnosis("the chat template refuses a plain greeting", where=_WHERE, because=because, fix=fix)
    raise Diagnosis("the chat template is broken", where=_WHERE, because=f"for a plain greeting, {because}", fix=fix)
