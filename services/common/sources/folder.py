"""A model's files in a local folder."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from ..errors import Diagnosis, brief
from .base import ModelSource, Pace, StoredFile


class LocalFile(StoredFile):
    def __init__(self, path: Path) -> None:
        status = path.stat()
        self.name, self.size, self._path, self._modified = path.name, status.st_size, path, status.st_mtime_ns

    def __fspath__(self) -> str:
        return str(self._path)

    def on_disk(self) -> "LocalFile":
        return self

    def read_into(self, offset: int, target: memoryview) -> None:
        with self.descriptor() as descriptor:
            while target and (count := os.preadv(descriptor, [target], offset)):
                target, offset = target[count:], offset + count
        if target:
            raise self.fault()

    @contextlib.contextmanager
    def descriptor(self) -> Iterator[int]:
        """Open for reading. If the file turns out to have changed by the end, that raises."""
        try:
            with self._path.open("rb", buffering=0) as file:
                yield file.fileno()
                status = os.fstat(file.fileno())
        except OSError as error:
            raise self.fault(error) from None
        if (status.st_size, status.st_mtime_ns) != (self.size, self._modified):
            raise self.fault()

    def fault(self, error: OSError | None = None) -> Diagnosis:
        if error:
            because, fix = brief(error), "check the disk, and that this user may read the file"
        else:
            because, fix = "it changed while it was being read", "start again when nothing is writing to it"
        return Diagnosis(f"cannot read {self.name}", where=f"reading {self._path.parent}", because=because, fix=fix)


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
