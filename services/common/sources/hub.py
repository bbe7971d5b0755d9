"""A model on the Hugging Face hub: a folder in the hub's cache, whose files arrive when they are first asked for.

Weights arrive only after their headers, which are read by ranges, have passed every check.
"""

import contextlib
import io
import logging
import os
import shutil
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_stream_backoff  # type: ignore[attr-defined]
from tqdm import tqdm

from ..errors import Diagnosis
from ..lifecycle.heartbeat import heart
from ..lifecycle.reporter import Reporter
from ..settings.shared import HubSettings
from ..units import format_bytes
from .base import not_opened
from .files import LocalFile, StoredFile
from .folder import FolderSource
from .foreign import refuse_foreign
from .hub_cache import abandoned_files, partial_files
from .hub_errors import cause_of, explain_download, explain_opening, is_absence

T = TypeVar("T")

_PARALLEL_DOWNLOADS, _PARALLEL_HEADERS = 8, 32
_WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pt")
_HEAD_BYTES = 64 << 10
_SMALLEST_FILE_WITH_A_BAR = 4 << 20


class _RemoteFile(StoredFile):
    """Weights that are not in the cache yet. Once they are, it reads them from there."""

    def __init__(self, name: str, size: int, head: bytes, read_range: Callable[[int, int], bytes]) -> None:
        self.name, self.size, self._head, self._read_range = name, size, head, read_range
        self.local: LocalFile | None = None

    def on_disk(self) -> LocalFile | None:
        return self.local

    def read_into(self, offset: int, target: memoryview) -> None:
        if self.local:
            return self.local.read_into(offset, target)
        end = offset + len(target)
        target[:] = self._head[offset:end] if end <= len(self._head) else self._read_range(offset, len(target))


class _RateLimitNotice(logging.Handler):
    """The hub's client sleeps for as long as a 429 asks, which may be minutes, and tells only its log."""

    def __init__(self, reporter: Reporter) -> None:
        super().__init__()
        self._reporter, self._has_told = reporter, False

    def emit(self, record: logging.LogRecord) -> None:
        if not self._has_told and record.getMessage().startswith("HTTP Error 429"):
            self._has_told = True
            notice = "The hub is limiting the rate of requests (status 429), so this waits as long as it asks."
            self._reporter.notice(notice, "warning")

    def listen(self) -> None:
        log = logging.getLogger(hf_raise_for_status.__module__)
        log.handlers, log.propagate = [self], False
        log.setLevel(logging.WARNING)


class HubSource(FolderSource):
    def __init__(
        self, name: str, first_files: Sequence[str], settings: HubSettings, reporter: Reporter, might_be_folder: bool
    ) -> None:
        huggingface_hub.logging.set_verbosity_error()
        _RateLimitNotice(reporter).listen()
        self.name, self._reporter = name, reporter
        self._remote: dict[str, _RemoteFile] = {}
        self._cache = settings.download_dir and os.path.expanduser(settings.download_dir)
        try:
            # The cache keeps a revision's files in one folder, named by its commit.
            super().__init__(name, self._download_any(first_files, settings.revision).parent)
        except Exception as error:
            if is_absence(cause_of(error)):
                refuse_foreign(name, self._list_on_hub(settings.revision))
            because, fix = explain_opening(name, first_files, settings.revision, cause_of(error))
            not_here = f"there is no folder {Path(name).absolute()}, and " if might_be_folder else ""
            raise not_opened(name, not_here + because, fix) from None

    def open(self, filename: str) -> StoredFile | None:
        cached = self._cached(filename, self.folder.name)
        if cached is not None:  # Either the file, or a note that the revision has none.
            return LocalFile(Path(cached)) if isinstance(cached, str) else None
        if huggingface_hub.constants.HF_HUB_OFFLINE or self._is_unlisted(filename):
            return None
        try:
            return self._open_remote(filename) if filename.endswith(_WEIGHTS_SUFFIXES) else self._open_local(filename)
        except Exception as error:
            if not is_absence(cause_of(error)):
                raise self._not_downloaded(filename, error) from None
        self._note_absence(filename)
        return None

    def open_all(self, filenames: Iterable[str]) -> list[StoredFile | None]:
        with ThreadPoolExecutor(_PARALLEL_HEADERS) as pool:
            return list(pool.map(self.open, filenames))

    def list_files(self) -> list[str]:
        return self._list_on_hub(self.folder.name) or super().list_files()

    def is_known_to_have(self, filename: str) -> bool:
        return bool(self.open(filename) if self._remote else super().open(filename))

    def check_room(self) -> None:
        model, wanted = self.folder.parent.parent, [file for file in self._remote.values() if not file.local]
        if sum(file.size for file in wanted) <= shutil.disk_usage(model).free:
            return  # The exact figures take a request for each file.
        with heart.waiting(), ThreadPoolExecutor(_PARALLEL_HEADERS) as pool:
            abandoned = {each.path: each.disk_bytes for each in abandoned_files(model)}  # `fetch` removes them.
            under_way = {each.etag: each.disk_bytes for each in partial_files(model) if each.path not in abandoned}
            needed = sum(pool.map(lambda file: self._bytes_to_come(file, under_way), wanted))
        if needed > (free := shutil.disk_usage(model).free + sum(abandoned.values())):
            raise Diagnosis(
                "the disk has no room for the model",
                where=f"downloading {self.name}",
                because=f"{format_bytes(needed)} must be downloaded, and {model.parent} has {format_bytes(free)} free",
                fix="free some space, or give --download-dir a folder on a larger disk",
            )

    def fetch(self) -> None:
        def download(file: _RemoteFile) -> None:
            file.local = file.local or self._diagnosed(file.name, lambda: self._open_local(file.name))

        with heart.waiting():
            for partial in abandoned_files(self.folder.parent.parent):
                with contextlib.suppress(OSError):  # Another start has removed it, or it is another user's.
                    partial.path.unlink()
        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            list(pool.map(download, self._remote.values()))

    def pin(self) -> bytes:
        self.fetch()
        return super().pin()

    def _bytes_to_come(self, file: _RemoteFile, under_way: dict[str, int]) -> int:
        """The cache holds files by ETag, so one that a new commit left unchanged is not downloaded again."""

        def ask() -> int:
            name, commit = self.name, self.folder.name
            found = huggingface_hub.hf_hub_download(
                name, file.name, revision=commit, cache_dir=self._cache, dry_run=True
            )
            if found.is_cached or not under_way:
                return 0 if found.is_cached else file.size
            metadata = huggingface_hub.get_hf_file_metadata(
                huggingface_hub.hf_hub_url(name, file.name, revision=commit)
            )
            return file.size - under_way.get(metadata.etag or "", 0)

        return self._diagnosed(file.name, ask)

    def _list_on_hub(self, revision: str | None) -> list[str]:
        """Empty if the hub does not say. A mirror may serve files and have no API."""
        with heart.waiting(), contextlib.suppress(Exception):
            timeout = huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT
            files = huggingface_hub.model_info(self.name, revision=revision, timeout=timeout).siblings
            return [file.rfilename for file in files or ()]
        return []

    def _open_local(self, filename: str) -> LocalFile:
        return LocalFile(self._download(filename, self.folder.name))

    def _open_remote(self, filename: str) -> _RemoteFile:
        def read_range(offset: int, count: int) -> bytes:
            return self._diagnosed(filename, lambda: self._get_range(filename, offset, count)[1])

        if filename not in self._remote:
            self._remote[filename] = _RemoteFile(filename, *self._get_range(filename, 0, _HEAD_BYTES), read_range)
        return self._remote[filename]

    def _get_range(self, filename: str, offset: int, count: int) -> tuple[int, bytes]:
        """The file's size, and those of the bytes that it has."""
        url = huggingface_hub.hf_hub_url(self.name, filename, revision=self.folder.name)
        headers = build_hf_headers() | {"Range": f"bytes={offset}-{offset + count - 1}", "Accept-Encoding": "identity"}
        timeout = huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT
        request = http_stream_backoff("GET", url, headers=headers, max_retries=2, timeout=timeout)
        with heart.waiting(), request as response:  # A rate limit's pause is not a hang.
            if response.status_code == 416:  # An empty file has no first byte.
                return 0, b""
            hf_raise_for_status(response)
            is_range = response.status_code == 206  # A mirror may send it all, of which we take the start.
            size = int(response.headers["Content-Range" if is_range else "Content-Length"].rpartition("/")[2])
            skipped, body = 0 if is_range else offset, bytearray()
            for chunk in response.iter_bytes():
                body += chunk
                if len(body) >= skipped + count:
                    break
        if len(body := body[skipped : skipped + count]) != min(count, size - offset):
            raise OSError("the hub's answer was cut short")
        return size, bytes(body)

    def _diagnosed(self, filename: str, work: Callable[[], T]) -> T:
        try:
            return work()
        except Exception as error:
            raise self._not_downloaded(filename, error) from None

    def _not_downloaded(self, filename: str, error: Exception) -> Diagnosis:
        because, fix = explain_download(self.name, self.folder.parent.parent, cause_of(error))
        return Diagnosis(f"cannot download {filename}", where=f"downloading {self.name}", because=because, fix=fix)

    def _download_any(self, filenames: Sequence[str], revision: str | None) -> Path:
        """One that is cached is tried first, since it needs no hub."""
        *others, last = sorted(filenames, key=lambda filename: not isinstance(self._cached(filename, revision), str))
        for filename in others:
            try:
                return self._download(filename, revision)
            except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
                if not is_absence(cause_of(error)):
                    raise
        return self._download(last, revision)

    def _cached(self, filename: str, revision: str | None) -> object:
        return huggingface_hub.try_to_load_from_cache(self.name, filename, cache_dir=self._cache, revision=revision)

    def _is_unlisted(self, filename: str) -> bool:
        """`hf download` leaves the revision's list of files in the cache, where the library is new enough."""
        if read_listing := getattr(huggingface_hub, "get_cached_repo_tree", None):
            with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
                files = read_listing(self.name, revision=self.folder.name, cache_dir=self._cache)
                return all(file.path != filename for file in files)
        return False

    def _note_absence(self, filename: str) -> None:
        """So that the next start needs no hub. The library does this too, but not for a mirror's plain 404."""
        note = self.folder.parent.parent / ".no_exist" / self.folder.name / filename
        with contextlib.suppress(OSError):
            note.parent.mkdir(parents=True, exist_ok=True)
            note.touch()

    def _download(self, filename: str, revision: str | None) -> Path:
        reporter = self._reporter

        class Bar(tqdm):  # type: ignore[type-arg]
            def __init__(self, *args: Any, **options: Any) -> None:
                super().__init__(*args, **{**options, "file": io.StringIO()})

            def display(self, *_: Any, **__: Any) -> None:
                if self.total and self.total >= _SMALLEST_FILE_WITH_A_BAR:
                    reporter.progress(f"downloading {filename}", int(self.n), int(self.total))

        download = huggingface_hub.hf_hub_download
        with heart.waiting():  # Perhaps for another process, which is downloading the same file.
            return Path(download(self.name, filename, revision=revision, cache_dir=self._cache, tqdm_class=Bar))
