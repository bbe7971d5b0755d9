"""Opens a model's tokenizer: through transformers, or through mistral-common."""

import contextlib
import dataclasses
import inspect
import json
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ...common.errors import Diagnosis, as_notice, brief
from ...common.lifecycle.reporter import Reporter
from ...common.settings.tokenizer import TokenizerSettings
from ...common.sources import CONFIGS, FolderSource, ModelSource, StoredFile, open_source
from ...common.sources.remote_code import remote_class
from . import mistral
from .given_template import decode_text, read_template

_SENTENCEPIECE = "tokenizer.model"
_WHOLE = "tokenizer.json"
_VOCABULARIES = (_WHOLE, _SENTENCEPIECE, "vocab.json")
_JSON_SETTINGS = ("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_NAMES_THE_CLASS = ("model_type", "tokenizer_class")  # All that a tokenizer needs of config.json.
_SPECIAL_TOKENS = ("bos_token", "eos_token", "unk_token", "pad_token", "sep_token", "cls_token", "mask_token")
_TEMPLATE = "chat_template.jinja"


def block_torch() -> None:
    """transformers imports torch if it can, which costs seconds and 200 MB. This service never needs it."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Its threads would only take the worker's cores.


def open_tokenizer_source(model: str, reporter: Reporter, settings: TokenizerSettings) -> ModelSource:
    name = settings.tokenizer or model
    revision = settings.tokenizer_revision or (settings.revision if name == model else None)
    first_files = (*CONFIGS, "tokenizer_config.json", "tekken.json")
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
            _take_tekkens_pattern(tokenizer.backend_tokenizer, source)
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
    names = [*_VOCABULARIES, *_JSON_SETTINGS, _TEMPLATE, "merges.txt"]
    files = {name: file for name, file in zip(names, source.open_all(names), strict=True) if file}
    vocabularies = files.keys() & _VOCABULARIES
    # transformers needs to be told what kind of tokenizer a SentencePiece file is for.
    is_complete = vocabularies - {_SENTENCEPIECE} or (vocabularies and "tokenizer_config.json" in files)
    if mode == "auto" and not is_complete:
        is_mistrals = vocabularies and "config.json" not in files and source.open("params.json")
        if is_mistrals or any(map(source.open, mistral.FILENAMES)):
            return _load_mistral(source)
    if not vocabularies:
        wanted = [*_VOCABULARIES, *["tekken.json", "tokenizer.model.v*"] * (mode == "auto")]
        raise _failure(source, f"there is none of {', '.join(wanted)} in {source.place}")
    return _load_transformers(source, files, settings.trust_remote_code)


def _load_mistral(source: ModelSource) -> mistral.MistralTokenizer:
    file = next(filter(None, map(source.open, (*mistral.FILENAMES, _SENTENCEPIECE))), None)
    if file is None:
        because = f"there is neither tekken.json nor tokenizer.model.v* in {source.place}"
        raise _failure(source, because, "leave out --tokenizer-mode mistral")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, file.name)
        path.write_bytes(_plain_utf8(file) if file.name.endswith(".json") else file.read())
        try:
            return mistral.MistralTokenizer(path)
        except Exception as error:
            said = brief(error).replace(f"{scratch}/", "")
            raise _failure(source, f"mistral-common cannot read {file.name}: {type(error).__name__}: {said}") from None


def _load_transformers(source: ModelSource, files: Mapping[str, StoredFile], trusted: bool) -> Any:
    """A family's class in transformers would replace the rules in tokenizer.json with its own, so none is used."""
    import transformers

    with _view(source, files) as folder:
        try:
            own = _own_class(source, trusted)
            kind = own or (transformers.TokenizersBackend if _WHOLE in files else transformers.AutoTokenizer)
            tokenizer = kind.from_pretrained(folder, local_files_only=True, trust_remote_code=bool(own and trusted))
            if _WHOLE in files:
                _name_usual_special_tokens(tokenizer, source)
        except Diagnosis:
            raise
        except Exception as error:
            raise _failure(source, brief(error)) from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise _failure(source, f"{type(tokenizer).__name__} is not built on the tokenizers library")
    # A tokenizer.json may be saved with either on, and a prompt must never be cut or padded in silence.
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def _name_usual_special_tokens(tokenizer: Any, source: ModelSource) -> None:
    """GPT-2's files, for one, do not say which token ends a text. The family's class has that as a default."""
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES, tokenizer_class_from_name

    values, config = source.read_json("tokenizer_config.json") or {}, _class_hints(source)
    name = values.get("tokenizer_class") or config.get("tokenizer_class")
    name = name or TOKENIZER_MAPPING_NAMES.get(config.get("model_type", ""))
    unnamed = [role for role in _SPECIAL_TOKENS if role not in values and getattr(tokenizer, role) is None]
    if not ({"bos_token", "eos_token"} & {*unnamed} and (kind := tokenizer_class_from_name(str(name)))):
        return
    for role, parameter in inspect.signature(kind.__init__).parameters.items():
        if (
            role in unnamed
            and parameter.default
            and tokenizer.backend_tokenizer.token_to_id(str(parameter.default)) is not None
        ):
            setattr(tokenizer, role, str(parameter.default))


def _take_tekkens_pattern(backend: Any, source: ModelSource) -> None:
    """Mistral says that some of its tokenizer.json files split text wrongly. The tekken.json beside them is right."""
    from tokenizers import Regex, decoders, pre_tokenizers

    is_byte_level = isinstance(backend.decoder, decoders.ByteLevel)
    config = (source.read_json("tekken.json") or {}).get("config") if is_byte_level else None
    if isinstance(config, dict) and (pattern := config.get("pattern")):
        split = pre_tokenizers.Split(Regex(pattern), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])


def _class_hints(source: ModelSource) -> dict[str, str]:
    """The rest of config.json is the worker's to judge."""
    config = source.read_json("config.json") or {}
    return {key: config[key] for key in _NAMES_THE_CLASS if isinstance(config.get(key), str)}


def _own_class(source: ModelSource, trusted: bool) -> Any:
    """From the model's own code, if transformers has no tokenizer for it. Of a slow and a fast one, the fast."""
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES, tokenizer_class_from_name

    values = source.read_json("tokenizer_config.json") or {}
    classes = values.get("auto_map") or {}
    references = list(filter(None, classes.get("AutoTokenizer") or () if isinstance(classes, dict) else classes))
    model_type = _class_hints(source).get("model_type")
    if not references or model_type in TOKENIZER_MAPPING_NAMES:
        return None
    if model_type == "minicpmv":  # Tokenyard has this model's code, and tokenizer.json says all the rest.
        return None
    if tokenizer_class_from_name(str(values.get("tokenizer_class")).removesuffix("Fast")):
        return None
    return remote_class(source, references[-1], trusted)


@contextlib.contextmanager
def _view(source: ModelSource, files: Mapping[str, StoredFile]) -> Iterator[Path]:
    """A folder for transformers, in which the files that people edit have no byte-order mark.

    transformers refuses one in JSON, and writes one from a template into every prompt. Mistral's files are left out,
    or it would prefer them.
    """
    with tempfile.TemporaryDirectory() as scratch:
        view = Path(scratch)
        for name, file in files.items():
            if name in _JSON_SETTINGS:
                values = _class_hints(source) if name == "config.json" else source.read_json(name)
                (view / name).write_text(json.dumps(values))
            else:
                (view / name).write_bytes(_plain_utf8(file) if name in (_TEMPLATE, _WHOLE) else file.read())
        for path in source.folder.absolute().iterdir() if isinstance(source, FolderSource) else ():
            if path.name not in files and path.name not in mistral.FILENAMES:
                (view / path.name).symlink_to(path)
        yield view


def _plain_utf8(file: StoredFile) -> bytes:
    try:
        return decode_text(file.read()).encode()
    except UnicodeError as error:
        because, fix = brief(error), "save it as UTF-8, or download it again"
        raise Diagnosis(f"cannot read {file.name}", where="loading the tokenizer", because=because, fix=fix) from None


def _failure(source: ModelSource, because: str, fix: str = "download the tokenizer's files again") -> Diagnosis:
    return Diagnosis(
        f"cannot load the tokenizer of {source.name}",
        where="loading the tokenizer",
        because=because,
        fix=f"{fix}, or name a folder or hub model that has its files with --tokenizer",
    )
