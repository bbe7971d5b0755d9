"""A model on the Hugging Face hub: a folder in the hub's cache, whose files arrive when they are first asked for."""

import contextlib
import io
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors
from tqdm import tqdm

from ..errors import Diagnosis, brief
from ..reporter import Reporter
from .folder import FolderSource

_PARALLEL_DOWNLOADS = 8
_SMALLEST_FILE_WITH_A_BAR = 4 << 20


class HubSource(FolderSource):
    def __init__(self, name: str, first_file: str, reporter: Reporter, might_be_folder: bool) -> None:
        huggingface_hub.logging.set_verbosity_error()
        self.name, self._reporter = name, reporter
        try:
            # The cache keeps a revision's files in one folder, named by its commit.
            super().__init__(name, self._download(first_file, None).parent)
        except Exception as error:
            raise _not_opened(name, first_file, error, might_be_folder) from None

    def fetch(self, filename: str) -> Path | None:
        commit = self.folder.name
        cached = huggingface_hub.try_to_load_from_cache(self.name, filename, revision=commit)
        if cached is not None:  # Either the file, or a note that the revision has none.
            return Path(cached) if isinstance(cached, str) else None
        if huggingface_hub.constants.HF_HUB_OFFLINE or self._is_unlisted(filename):
            return None
        try:
            return self._download(filename, commit)
        except Exception as error:
            cause = _cause(error)
        if not _is_absence(cause):
            raise Diagnosis(
                f"cannot download {filename}",
                where=f"downloading {self.name}",
                because=_status(cause) if isinstance(cause, errors.HfHubHTTPError) else brief(cause),
                fix=f"check the network, HF_TOKEN and the free space under {self.folder.parent.parent}, then start "
                "again; if the cache holds the whole model, set HF_HUB_OFFLINE=1",
            )
        self._note_absence(filename)
        return None

    def fetch_all(self, filenames: Iterable[str]) -> list[Path | None]:
        with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
            return list(pool.map(self.fetch, filenames))

    def _is_unlisted(self, filename: str) -> bool:
        """`hf download` leaves the revision's list of files in the cache, where the library is new enough."""
        if read_listing := getattr(huggingface_hub, "get_cached_repo_tree", None):
            with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
                return all(file.path != filename for file in read_listing(self.name, revision=self.folder.name))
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

        return Path(huggingface_hub.hf_hub_download(self.name, filename, revision=revision, tqdm_class=Bar))


def _cause(error: Exception) -> BaseException:
    """The library reports most failures as a file that is not in the cache."""
    return error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__ else error


def _is_absence(cause: BaseException) -> bool:
    of_the_model = isinstance(cause, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
    return isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404 and not of_the_model


def _status(error: errors.HfHubHTTPError) -> str:
    return f"the hub answered with status {error.response.status_code}"


def _not_opened(name: str, first_file: str, error: Exception, might_be_folder: bool) -> Diagnosis:
    check_name = "check the name; for a private or gated model, set HF_TOKEN"
    cause = _cause(error)
    if isinstance(cause, errors.GatedRepoError):
        because, fix = "the model is gated", f"accept its terms at huggingface.co/{name}, and set HF_TOKEN"
    elif isinstance(cause, errors.RepositoryNotFoundError):
        because, fix = "the hub has no such model, or it is private", check_name
    elif isinstance(cause, errors.HFValidationError):
        because, fix = "that is not a valid hub name", "give a folder, or a name of the form OWNER/MODEL"
    elif isinstance(cause, errors.RemoteEntryNotFoundError):
        because, fix = f"the hub has no {first_file} under that name", "name a model in transformers' format"
    elif isinstance(cause, errors.HfHubHTTPError):
        because, fix = _status(cause), check_name if cause.response.status_code < 429 else "start again later"
    else:
        because = f"it is not in the hub's cache, and could not be downloaded: {brief(cause)}"
        fix = "check the network and HF_HUB_OFFLINE, or give a folder that holds the model"
    if might_be_folder:
        because = f"there is no folder {Path(name).absolute()}, and {because}"
    return Diagnosis(f"cannot open the model {name!r}", where="finding the model", because=because, fix=fix)
