"""A model under s3://bucket/prefix. Each object is read as it was listed, by ranges, and never copied to disk."""

import json
import posixpath
from dataclasses import dataclass

from ..errors import Diagnosis, quoted
from .base import ModelSource, Pace, not_opened
from .files import StoredFile
from .foreign import gguf_refusal, is_gguf_name
from .s3_client import Bucket, Version

_NAMES_SHOWN = 5


@dataclass(eq=False)
class S3File(StoredFile):
    name: str
    size: int
    bucket: Bucket
    key: str
    etag: str

    def read_into(self, offset: int, target: memoryview) -> None:
        self.bucket.read_into(self.key, Version(self.size, self.etag), offset, target)


class S3Source(ModelSource):
    pace = Pace(concurrency=16, request_bytes=4 << 20, gap_bytes=512 << 10)

    def __init__(self, name: str, pin: bytes | None = None) -> None:
        bucket, _, prefix = name[len("s3://") :].partition("/")
        prefix = prefix.rstrip("/")
        self.name, self.place, self._prefix = name, name.rstrip("/"), prefix and f"{prefix}/"
        self._bucket = Bucket(bucket, name, has_answered=pin is not None)
        self._listings: dict[str, dict[str, Version]] = {}
        self._opened: dict[str, Version | None] = {}
        if pin is not None:
            self._opened = {key: version and Version(*version) for key, version in json.loads(pin).items()}
            return
        self._listings[self._prefix], folders = self._bucket.list_folder(self._prefix)
        if not self._listings[self._prefix]:
            raise self._nothing_there(folders)

    def open(self, filename: str) -> StoredFile | None:
        key = self._prefix + posixpath.normpath(filename)
        folder, slash, _ = key.rpartition("/")
        if key not in self._opened:
            self._opened[key] = self._listing(folder + slash).get(key)
        version = self._opened[key]
        return S3File(filename, version.size, self._bucket, key, version.etag) if version else None

    def list_files(self) -> list[str]:
        return [key.removeprefix(self._prefix) for key in self._listing(self._prefix)]

    def pin(self) -> bytes:
        return json.dumps(self._opened).encode()

    def _listing(self, folder: str) -> dict[str, Version]:
        if folder not in self._listings:
            self._listings[folder], _ = self._bucket.list_folder(folder)
        return self._listings[folder]

    def _nothing_there(self, folders: list[str]) -> Diagnosis:
        bucket, prefix = self._bucket, self._prefix
        if prefix and not folders:
            try:
                objects, folders = bucket.list_folder("".join(prefix[:-1].rpartition("/")[:2]))
            except Diagnosis:  # A policy may allow only the one prefix.
                objects = {}
            if prefix[:-1] in objects and is_gguf_name(prefix[:-1]):
                return gguf_refusal(self.name, "it is a .gguf object")
            if prefix[:-1] in objects:
                return not_opened(self.name, "it is one object", "give the prefix that holds all the model's files")
        where = f"under the prefix {quoted(prefix)}" if prefix else "at its top"
        near = ", ".join(folders[:_NAMES_SHOWN]) + ", ..." * (len(folders) > _NAMES_SHOWN)
        because = f"the bucket {quoted(bucket.name)} at {bucket.endpoint} has no files {where}"
        return not_opened(self.name, because, "check the prefix" + f"; the bucket has {near}" * bool(near))
