"""A model's files in a local folder."""

import contextlib
import os
from pathlib import Path

from .base import ModelSource, Pace
from .files import LocalFile, StoredFile


class FolderSource(ModelSource):
    pace = Pace(concurrency=8, request_bytes=512 << 10, gap_bytes=16 << 10, is_local=True)

    def __init__(self, name: str, folder: Path) -> None:
        self.name, self.folder, self.place = name, folder, str(folder.absolute())

    def open(self, filename: str) -> StoredFile | None:
        path = self.folder / filename
        return LocalFile(path) if path.is_file() else None

    def list_files(self) -> list[str]:
        with contextlib.suppress(OSError):  # A folder may let its files be read, and not listed.
            return [path.name for path in self.folder.iterdir() if path.is_file()]
        return []

    def pin(self) -> bytes:
        return os.fsencode(self.folder)
