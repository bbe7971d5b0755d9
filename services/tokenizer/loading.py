"""Opens a model's tokenizer through transformers, which knows each family's quirks."""

import codecs
import contextlib
import json
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..common.errors import Diagnosis, brief
from ..common.reporter import Reporter
from ..common.sources import FolderSource, open_source

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_JSON_SETTINGS = ("config.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TEMPLATE = "chat_template.jinja"


def block_torch() -> None:
    """transformers imports torch if it can, which costs seconds and 200 MB. This service never needs it."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # Its threads would only take the worker's cores.


def load_tokenizer(name: str, reporter: Reporter) -> Any:
    def failure(because: str) -> Diagnosis:
        return Diagnosis(
            f"cannot load the tokenizer of {name}",
            where="loading the tokenizer",
            because=because,
            fix="download the tokenizer's files again, or name a folder or hub model that has them with --tokenizer",
        )

    source = open_source(name, reporter)
    paths = source.fetch_all([*_VOCABULARIES, *_JSON_SETTINGS, _TEMPLATE, "merges.txt"])
    if not any(paths[: len(_VOCABULARIES)]):
        raise failure(f"there is none of {', '.join(_VOCABULARIES)} in {source.folder.absolute()}")

    from transformers import AutoTokenizer

    with _as_plain_utf8(source) as folder:
        try:
            tokenizer = AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)
        except Exception as error:
            raise failure(brief(error)) from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise failure(f"{type(tokenizer).__name__} is not built on the tokenizers library")
    # A tokenizer.json may be saved with either on, and a prompt must never be cut or padded in silence.
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


@contextlib.contextmanager
def _as_plain_utf8(source: FolderSource) -> Iterator[Path]:
    """A view of the folder in which the files that people edit have no byte-order mark.

    transformers refuses one in JSON, and writes one from a template into every prompt.
    """
    with tempfile.TemporaryDirectory() as scratch:
        view = Path(scratch)
        for path in source.folder.absolute().iterdir():
            if path.name in _JSON_SETTINGS and path.is_file():
                (view / path.name).write_text(json.dumps(source.read_json(path.name)))
            elif path.name == _TEMPLATE and path.is_file():
                raw = path.read_bytes()
                is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
                (view / path.name).write_bytes(
                    raw.decode("utf-16").encode() if is_utf16 else raw.removeprefix(codecs.BOM_UTF8)
                )
            else:
                (view / path.name).symlink_to(path)
        yield view
