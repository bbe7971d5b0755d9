"""One of a model's files, wherever it is stored, and the kind that is on this machine's disk."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path

from ..errors import Diagnosis, brief


class StoredFile(ABC):
    """One version of a file. Any thread may read it. A failure, or a change to the file, raises a `Diagnosis`."""

    name: str
    size: int

    @abstractmethod
    def read_into(self, offset: int, target: memoryview) -> None:
        """Fill `target`, which must end within the file."""

    def on_disk(self) -> "LocalFile | None":
        return None

    def read(self, offset: int = 0, count: int | None = None) -> bytes:
        """Up to `count` bytes, or all the rest."""
        rest = max(0, self.size - offset)
        buffer = bytearray(rest if count is None else min(count, rest))
        if buffer:
            self.read_into(offset, memoryview(buffer))
        return bytes(buffer)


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
