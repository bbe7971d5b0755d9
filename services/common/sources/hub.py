"""A model on the Hugging Face hub: a folder in the hub's cache, whose files arrive when they are first asked for."""

import contextlib
import io
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from tqdm import tqdm

from ..errors import Diagnosis, brief
from ..reporter import Reporter
from ..settings import HubSettings
from .base import StoredFile, not_opened
from .folder import FolderSource, LocalFile

_PARALLEL_DOWNLOADS = 8
_SMALLEST_FILE_WITH_A_BAR = 4 << 20


class HubSource(FolderSource):
    def __init__(
        self, name: str, first_files: Sequence[str], settings: HubSettings, reporter: Reporter, might_be_folder: bool
    ) -> None:
        huggingface_hub.logging.set_verbosity_error()
        self.name, self._reporter = name, reporter
        self._cache = settings.download_dir and os.path.expanduser(settings.download_dir)
        try:
            # The cache keeps a revision's files in one folder, named by its commit.
            super().__init__(name, self._download_any(first_files, settings.revision).parent)
        except Exception as error:
            because, fix = _explain(name, first_files, settings.revision, _cause(error))
            not_here = f"there is no folder {Path(name).absolute()}, and " if might_be_folder else ""
            raise not_opened(name, not_here + because, fix) from None

    def open(self, filename: str) -> StoredFile | None:
        path = self._fetch(filename)
        return LocalFile(path) if path else None

    def open_all(self, filenames: Iterable[str]) -> list[StoredFile | None]:
        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            return list(pool.map(self.open, filenames))

    def _download_any(self, filenames: Sequence[str], revision: str | None) -> Path:
        try:
            return self._download(filenames[0], revision)
        except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            if _is_absence(_cause(error)) and filenames[1:]:
                return self._download_any(filenames[1:], revision)
            for filename in filenames[1:]:  # The hub may be out of reach.
                if isinstance(cached := self._cached(filename, revision), str):
                    return Path(cached)
            raise

    def _cached(self, filename: str, revision: str | None) -> object:
        return huggingface_hub.try_to_load_from_cache(self.name, filename, cache_dir=self._cache, revision=revision)

    def _fetch(self, filename: str) -> Path | None:
        commit = self.folder.name
        cached = self._cached(filename, commit)
        if cached is not None:  # Either the file, or a note that the revision has none.
            return Path(cached) if isinstance(cached, str) else None
        if huggingface_hub.constants.HF_HUB_OFFLINE or self._is_unlisted(filename):
            return None
        try:
            return self._download(filename, commit)
        except Exception as error:
            cause = _cause(error)
        if not _is_absence(cause):
            because = _status(cause) if isinstance(cause, errors.HfHubHTTPError) else brief(cause)
            fix = (
                f"check the network, HF_TOKEN and the free space under {self.folder.parent.parent}, then start "
                "again; if the cache holds the whole model, set HF_HUB_OFFLINE=1"
            )
            if isinstance(cause, errors.GatedRepoError):
                because, fix = _explain_gate(self.name, cause)
            raise Diagnosis(f"cannot download {filename}", where=f"downloading {self.name}", because=because, fix=fix)
        self._note_absence(filename)
        return None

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
        return Path(download(self.name, filename, revision=revision, cache_dir=self._cache, tqdm_class=Bar))


def _cause(error: Exception) -> BaseException:
    """The library reports most failures as a file that is not in the cache."""
    return error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error


def _is_absence(cause: BaseException) -> bool:
    of_the_model = isinstance(cause, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
    return isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404 and not of_the_model


def _status(error: errors.HfHubHTTPError) -> str:
    return f"the hub answered with status {error.response.status_code}"


def _explain_gate(name: str, error: errors.GatedRepoError) -> tuple[str, str]:
    accept = f"accept its terms at huggingface.co/{name}"
    if huggingface_hub.get_token() is None:
        return "the model is gated, and no token is set", f"{accept}, and set HF_TOKEN"
    if error.response.status_code == 401:
        return "the model is gated, and the hub does not know the token", f"{accept}, and renew HF_TOKEN"
    because = "the model is gated, and the token has no access to it"
    return because, f"{accept} with the token's account, and let the token read gated models"


def _explain(name: str, first_files: Sequence[str], revision: str | None, cause: BaseException) -> tuple[str, str]:
    check_name = "check the name; for a private or gated model, set HF_TOKEN"
    if isinstance(cause, errors.GatedRepoError):
        return _explain_gate(name, cause)
    if isinstance(cause, errors.RepositoryNotFoundError):
        return "the hub has no such model, or it is private", check_name
    if isinstance(cause, errors.RevisionNotFoundError):
        return f"it has no revision {revision or 'main'!r}", "give --revision a branch, a tag or a commit that it has"
    if isinstance(cause, errors.HFValidationError):
        return "that is not a valid hub name", "give a folder, or a name of the form OWNER/MODEL"
    if isinstance(cause, errors.RemoteEntryNotFoundError):
        fix = "name a model in transformers' format or in Mistral's"
        return f"the hub has no {' or '.join(first_files)} under that name", fix
    if isinstance(cause, errors.HfHubHTTPError):
        fix = check_name + "; check --revision too" * bool(revision)
        return _status(cause), fix if cause.response.status_code < 429 else "start again later"
    if isinstance(cause, OSError) and cause.filename:
        return f"the cache cannot be written: {brief(cause)}", "give --download-dir a folder that this user may write"
    what = f"its revision {revision!r}" if revision else "it"
    if huggingface_hub.constants.HF_HUB_OFFLINE:
        fix = "unset HF_HUB_OFFLINE, or give --download-dir the cache that holds it"
        return f"{what} is not in the hub's cache, and HF_HUB_OFFLINE is set", fix
    because = f"{what} is not in the hub's cache, and could not be downloaded: {brief(cause)}"
    return because, "check the network and HF_ENDPOINT, or give a folder that holds the model"
