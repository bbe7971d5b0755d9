"""Opens the input and the output, each of which may be a file, a pipe or a URL."""

import contextlib
import os
import shutil
import sqlite3
import stat
import sys
import tempfile
import urllib.request
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from typing import BinaryIO, cast

import xxhash

from ...common.errors import Diagnosis, brief

_SECONDS_OF_SILENCE = 120


def is_url(place: str) -> bool:
    return place.startswith(("http://", "https://"))


def shown(place: str) -> str:
    """A presigned URL's query is a secret."""
    return place.partition("?")[0] if is_url(place) else place


@contextlib.contextmanager
def reading(place: str) -> Iterator[None]:
    try:
        yield
    except (OSError, HTTPException, ValueError) as error:
        where, fix = "reading the requests", "check --input-file, which must be JSON Lines in UTF-8"
        raise Diagnosis(f"cannot read the batch {shown(place)}", where=where, because=_why(error), fix=fix) from None


@contextlib.contextmanager
def writing(place: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except (OSError, HTTPException, sqlite3.Error) as error:
        fix = "check --output-file and the room on its disk, and run the same command again"
        raise cannot_write(place, _why(error), fix) from None


def cannot_write(place: str, because: str, fix: str) -> Diagnosis:
    return Diagnosis(f"cannot write the results to {shown(place)}", where="running the batch", because=because, fix=fix)


def open_input(place: str, tmp_dir: str | None) -> BinaryIO:
    """The input is read twice, first to count it. So one that is not a regular file is copied to disk."""
    with reading(place):
        if os.path.isfile(path := os.path.expanduser(place)):
            return open(path, "rb")
        copy = tempfile.TemporaryFile(dir=_staging_folder(tmp_dir))  # noqa: SIM115
        with (
            urllib.request.urlopen(place, timeout=_SECONDS_OF_SILENCE) if is_url(place) else open(path, "rb") as source
        ):
            shutil.copyfileobj(source, copy)
            if getattr(source, "length", 0):
                raise OSError("the download ended early")
        copy.flush()
        return cast(BinaryIO, copy)


class Output:
    """The results for a URL go to a local file first. That file's name comes from the URL, so a later run finds it."""

    def __init__(self, place: str, tmp_dir: str | None) -> None:
        self.place = place
        if is_url(place):
            path = str(_staging_folder(tmp_dir) / f"{xxhash.xxh3_64_hexdigest(shown(place).encode())}.jsonl")
        else:
            path = os.path.expanduser(place)
        # An earlier output stays as it is until `begin`, in case the model fails to start.
        self._is_new, self._path = not os.path.exists(path), path
        self.file = open(path, "ab")  # noqa: SIM115
        self._status = os.fstat(self.file.fileno())
        self._is_regular = stat.S_ISREG(self._status.st_mode)
        self.journal_path = f"{os.path.realpath(path)}.progress" if self._is_regular else ""
        if sys.stdout and self.is_same_as(sys.stdout.fileno()):
            os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Our own messages must not get among the results.

    def is_same_as(self, fd: int) -> bool:
        return os.path.samestat(self._status, os.fstat(fd))

    def begin(self) -> None:
        self._is_new = False
        if self._is_regular:
            self.file.truncate(0)

    def finish(self) -> None:
        """Once this has returned, the results are safe without the journal."""
        if self._is_regular:
            os.fsync(self.file.fileno())
        if is_url(self.place):
            headers = {"Content-Length": str(os.path.getsize(self._path)), "Content-Type": "application/octet-stream"}
            with open(self._path, "rb") as results:
                upload = urllib.request.Request(self.place, results, headers, method="PUT")
                urllib.request.urlopen(upload, timeout=_SECONDS_OF_SILENCE).close()
            os.unlink(self._path)

    def close(self) -> None:
        with contextlib.suppress(OSError):  # Every write is flushed, so its failure has been reported.
            self.file.close()
        if self._is_new:
            os.unlink(self._path)


def _staging_folder(given: str | None) -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tokenyard", "batches")
    (folder := Path(given or usual).expanduser()).mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


def _why(error: Exception) -> str:
    return getattr(error, "strerror", None) or brief(error)
