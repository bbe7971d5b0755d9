"""A model's files in a local folder."""

import contextlib
import os
from pathlib import Path

from ..errors import Diagnosis, brief
from .base import ModelSource, Pace, StoredFile


class LocalFile(StoredFile):
    def __init__(self, path: Path) -> None:
        status = path.stat()
        self.name, self.size, self._path, self._modified = path.name, status.st_size, path, status.st_mtime_ns

    def __fspath__(self) -> str:
        return str(self._path)

    def read_into(self, offset: int, target: memoryview) -> None:
        try:
            with self._path.open("rb", buffering=0) as file:
                file.seek(offset)
                while target and (count := file.readinto(target)):
                    target = target[count:]
                status = os.fstat(file.fileno())
        except OSError as error:
            because, fix = brief(error), "check the disk, and that this user may read the file"
        else:
            if not target and (status.st_size, status.st_mtime_ns) == (self.size, self._modified):
                return
            because, fix = "it changed while it was being read", "start again when nothing is writing to it"
        raise Diagnosis(f"cannot read {self.name}", where=f"reading {self._path.parent}", because=because, fix=fix)


class FolderSource(ModelSource):
    pace = Pace(concurrency=8, request_bytes=512 << 10, gap_bytes=16 << 10)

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
