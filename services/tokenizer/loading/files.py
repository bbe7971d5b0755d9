"""What both kinds of tokenizer need in order to read their files."""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...common.errors import Diagnosis
from ...common.sources import ModelSource, StoredFile

SENTENCEPIECE, TOKENIZER_JSON, TOKENIZER_CONFIG = "tokenizer.model", "tokenizer.json", "tokenizer_config.json"


@contextlib.contextmanager
def copied_to_folder(source: ModelSource, files: Iterable[StoredFile]) -> Iterator[Path]:
    """For the libraries that only take a path, which a file in S3 lacks. They refuse text with a byte-order mark."""
    with tempfile.TemporaryDirectory() as folder:
        for file in files:
            text = source.read_text(file.name) if file.name.endswith((".json", ".jinja")) else None
            Path(folder, file.name).write_bytes(file.read() if text is None else text.encode())
        yield Path(folder)


def not_loaded(source: ModelSource, because: str, fix: str = "download the tokenizer's files again") -> Diagnosis:
    return Diagnosis(
        f"cannot load the tokenizer of {source.name}",
        where="loading the tokenizer",
        because=because,
        fix=f"{fix}, or name a folder or hub model that has its files with --tokenizer",
    )
