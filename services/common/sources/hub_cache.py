"""The partial files in the hub's cache. A process that is killed leaves its own, and no download resumes them."""

import contextlib
import os
import time
from pathlib import Path
from typing import NamedTuple

from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

# On some network file systems a lock does not reach other machines, so a file must also have stopped changing.
_QUIET_SECONDS = 10
_SECONDS_FOR_A_LOCK = 0.01


class PartialFile(NamedTuple):
    path: Path
    status: os.stat_result

    @property
    def etag(self) -> str:
        return self.path.name.partition(".")[0]

    @property
    def disk_bytes(self) -> int:
        return min(self.status.st_size, self.status.st_blocks * 512)


def partial_files(model: Path) -> list[PartialFile]:
    """`model` is the model's folder in the cache."""
    found = []
    for path in model.glob("blobs/*.incomplete"):
        with contextlib.suppress(FileNotFoundError):  # Its download has just ended.
            found.append(PartialFile(path, path.stat()))
    return found


def abandoned_files(model: Path) -> list[PartialFile]:
    """The partial files that no process is writing. It may take a few seconds to tell."""
    unlocked = {each.path: each.status.st_mtime for each in partial_files(model) if _is_unlocked(model, each.etag)}
    if not unlocked:
        return []
    age = max(0, time.time() - max(unlocked.values()))
    time.sleep(max(0, _QUIET_SECONDS - age))
    return [each for each in partial_files(model) if unlocked.get(each.path) == each.status.st_mtime]


def _is_unlocked(model: Path, etag: str) -> bool:
    """The client holds this lock for the whole of a download."""
    try:
        with WeakFileLock(model.parent / ".locks" / model.name / f"{etag}.lock", timeout=_SECONDS_FOR_A_LOCK):
            return True
    except OSError:  # A timeout, or a cache that this user may not change.
        return False
