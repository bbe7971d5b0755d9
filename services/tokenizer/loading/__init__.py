"""Loads and checks a model's tokenizer, with transformers or mistral-common, and gives each token's bytes."""

import dataclasses
import os
import sys
from typing import Any

from ...common.errors import Diagnosis, as_notice, brief
from ...common.lifecycle.reporter import Reporter
from ...common.settings.tokenizer import TokenizerSettings
from ...common.sources import CONFIGS, ModelSource, open_source
from . import mistral
from .files import SENTENCEPIECE, TOKENIZER_CONFIG, TOKENIZER_JSON, copied_to_folder, not_loaded
from .given_template import read_template
from .hugging_face import load_hugging_face, use_tekken_pattern
from .kimi import TIKTOKEN, is_kimis

_VOCABULARIES = (TOKENIZER_JSON, SENTENCEPIECE, "vocab.json")
_OF_OLDER_ENCODERS = ("vocab.txt", "sentencepiece.bpe.model")
_OTHER_FILES = (TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json", "chat_template.jinja", "merges.txt")


def block_torch() -> None:
    """transformers imports torch if it can, which costs seconds and 200 MB. This service never needs it."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Its threads would only take the worker's cores.


def open_tokenizer_source(model: str, reporter: Reporter, settings: TokenizerSettings) -> ModelSource:
    name = settings.tokenizer or model
    revision = settings.tokenizer_revision or (settings.revision if name == model else None)
    first_files = (*CONFIGS, TOKENIZER_CONFIG, "tekken.json")
    return open_source(name, reporter, dataclasses.replace(settings, revision=revision), first_files)


def load_tokenizer(
    model: str, reporter: Reporter, settings: TokenizerSettings | None = None, source: ModelSource | None = None
) -> Any:
    """One of transformers' tokenizers, or a `MistralTokenizer`."""
    settings = settings or TokenizerSettings()
    template = settings.chat_template and read_template(settings.chat_template)
    source = source or open_tokenizer_source(model, reporter, settings)
    tokenizer = _load(source, settings)
    if not isinstance(tokenizer, mistral.MistralTokenizer):
        try:
            use_tekken_pattern(tokenizer.backend_tokenizer, source)
        except Diagnosis as unread:
            reporter.notice(as_notice(unread.message), "warning")
    if template and isinstance(tokenizer, mistral.MistralTokenizer):
        raise Diagnosis(
            "cannot use --chat-template with Mistral's tokenizer",
            where="loading the tokenizer",
            because="mistral-common makes prompts without a template",
            fix="leave it out, or add --tokenizer-mode hf if the model has transformers' files too",
        )
    if template:
        tokenizer.chat_template = template
    return tokenizer


def _load(source: ModelSource, settings: TokenizerSettings) -> Any:
    if (mode := settings.tokenizer_mode) == "mistral":
        return _load_mistral(source)
    names = [*_VOCABULARIES, *_OTHER_FILES]
    files = {name: file for name, file in zip(names, source.open_all(names), strict=True) if file}
    if TOKENIZER_JSON not in files and is_kimis(source) and (ranks := source.open(TIKTOKEN)):
        files[TIKTOKEN] = ranks
    if not files.keys() & {*_VOCABULARIES, TIKTOKEN}:
        files |= {file.name: file for file in source.open_all(_OF_OLDER_ENCODERS) if file}
    vocabularies = files.keys() & {*_VOCABULARIES, *_OF_OLDER_ENCODERS, TIKTOKEN}
    # transformers needs to be told what kind of tokenizer a SentencePiece file is for.
    is_complete = vocabularies - {SENTENCEPIECE} or (vocabularies and TOKENIZER_CONFIG in files)
    if mode == "auto" and not is_complete:
        is_mistrals = vocabularies and not source.open("config.json") and source.open("params.json")
        if is_mistrals or any(map(source.open, mistral.FILENAMES)):
            return _load_mistral(source)
    if not vocabularies:
        wanted = [*_VOCABULARIES, *["tekken.json", "tokenizer.model.v*"] * (mode == "auto")]
        raise not_loaded(source, f"there is none of {', '.join(wanted)} in {source.place}")
    return load_hugging_face(source, files, settings.trust_remote_code)


def _load_mistral(source: ModelSource) -> mistral.MistralTokenizer:
    file = next(filter(None, map(source.open, (*mistral.FILENAMES, SENTENCEPIECE))), None)
    if file is None:
        because = f"there is neither tekken.json nor tokenizer.model.v* in {source.place}"
        raise not_loaded(source, because, "leave out --tokenizer-mode mistral")
    with copied_to_folder(source, [file]) as folder:
        try:
            return mistral.MistralTokenizer(folder / file.name)
        except Exception as error:
            said = f"{type(error).__name__}: {brief(error)}".replace(f"{folder}/", "")
            raise not_loaded(source, f"mistral-common cannot read {file.name}: {said}") from None
