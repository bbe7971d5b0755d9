"""What a folder, the hub and S3 have in common."""

import json
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, NamedTuple

from ..errors import Diagnosis, DiagnosisKind, brief
from ..text_files import decode_text
from .files import StoredFile
from .overrides import override


class Pace(NamedTuple):
    """How a kind of storage is best read."""

    concurrency: int
    request_bytes: int  # The most in one read.
    gap_bytes: int  # Reading this many unwanted bytes costs less than another read.
    is_local: bool = False  # A read is often only a copy from the page cache.


class ModelSource(ABC):
    name: str  # As the user typed it.
    place: str  # Where its files lie, for messages.
    pace: Pace

    @abstractmethod
    def open(self, filename: str) -> StoredFile | None:
        """None if the model has no such file."""

    @abstractmethod
    def pin(self) -> bytes:
        """A token for `open_pinned`, with which another process sees the same versions of the files opened so far."""

    @abstractmethod
    def list_files(self) -> list[str]:
        """At least the top-level files. If the hub cannot be reached, only those in its cache."""

    def is_known_to_have(self, filename: str) -> bool:
        """Unlike `open`, this makes no network request if the model is already cached."""
        return self.open(filename) is not None

    def check_room(self) -> None:
        """Refuse if `fetch` could not succeed for want of disk space."""
        return

    def fetch(self) -> None:
        """Call this before reading weights. Until then, only the headers of the files opened so far are cheap."""
        return

    def open_all(self, filenames: Iterable[str]) -> list[StoredFile | None]:
        return [self.open(filename) for filename in filenames]

    def read_config(self, filename: str, overrides: str | None) -> dict[str, Any] | None:
        """Read a JSON file, and apply --hf-overrides to it."""
        values = self.read_json(filename)
        return values if values is None else override(values, json.loads(overrides or "{}"))

    def read_text(self, filename: str) -> str | None:
        if (file := self.open(filename)) is None:
            return None
        try:
            return decode_text(file.read())
        except UnicodeError as error:
            raise self._unreadable(filename, f"it is not UTF-8 text: {brief(error)}") from None

    def read_json(self, filename: str) -> dict[str, Any] | None:
        content = self.read_any_json(filename)
        if content is not None and not isinstance(content, dict):
            raise self._unreadable(filename, "it does not hold a JSON object")
        return content

    def read_any_json(self, filename: str) -> object:
        if (text := self.read_text(filename)) is None:
            return None
        try:
            if (content := json.loads(text)) is not None:
                return content
            because = "it does not hold a JSON object"
        except json.JSONDecodeError as error:
            because = f"it is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}"
        except (ValueError, RecursionError) as error:
            because = str(error)
        raise self._unreadable(filename, because)

    def _unreadable(self, filename: str, because: str) -> Diagnosis:
        fix = f"correct {self.place}/{filename}, or download it again"
        return Diagnosis(f"cannot read {filename}", where=f"reading {self.name}", because=because, fix=fix)


def not_opened(model: str, because: str, fix: str) -> Diagnosis:
    return Diagnosis(
        f"cannot open the model {model!r}",
        where="finding the model",
        because=because,
        fix=fix,
        kind=DiagnosisKind.NO_MODEL,
    )
