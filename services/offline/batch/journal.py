"""The answers of a run that has not finished, from which the next run goes on.

An answer is kept under a hash of its line. So lines may be added, moved or corrected between two runs, and only those
that are new are sent.
"""

import os
import sqlite3
from collections.abc import Mapping

from ...common.errors import Diagnosis
from .disk_map import DiskMap

_HAS_ANSWERS = "has answers"


class Journal:
    def __init__(self, path: str) -> None:
        """With an empty path, nothing outlasts this run."""
        self.path = path
        try:
            self._entries = DiskMap(path)
        except sqlite3.Error as error:
            if error.sqlite_errorname == "SQLITE_BUSY":
                raise self._unusable("another run-batch is using it", "wait for that one, or stop it") from None
            raise self._unusable(str(error), "check that its folder is writable, or delete it to start over") from None
        self.has_answers = bool(self._entries.get(_HAS_ANSWERS))

    def require_same(self, settings: Mapping[str, object], remark: str = "") -> None:
        """Refuse to mix the answers of two models, or of two ways to prompt one. The refusal adds the `remark`."""
        for name, value in settings.items():
            if self.has_answers and self._entries.get(name) not in (None, repr(value)):
                because = f"its answers were made with {name} {self._entries.get(name)}, and this run has {value!r}"
                raise self._unusable(because + remark, "run it as before, or delete that file to start over")
            self._entries.put(name, repr(value))

    def answer(self, key: bytes) -> bytes | None:
        result: bytes | None = self._entries.get(key)
        return result

    def add(self, key: bytes, result: bytes) -> None:
        if not self.has_answers:
            self.has_answers = True
            self._entries.put(_HAS_ANSWERS, 1)
        self._entries.put(key, result)

    def finish(self) -> None:
        """Call it once the output is whole and safe. `close` then deletes the file."""
        self.has_answers = False

    def close(self) -> None:
        self._entries.close()
        if self.path and not self.has_answers:
            os.unlink(self.path)

    def _unusable(self, because: str, fix: str) -> Diagnosis:
        where = "looking for an earlier run's answers"
        return Diagnosis(f"cannot use the progress file {self.path}", where=where, because=because, fix=fix)
