"""A dictionary in SQLite, for whatever would otherwise make memory grow with the number of requests."""

import sqlite3
from typing import Any

Key = bytes | int | str


class DiskMap:
    """Each change is committed at once, so it survives a kill. While it is open, no other process can open its file."""

    def __init__(self, path: str = "") -> None:
        """Without a path it is temporary, and leaves no file."""
        self._database = sqlite3.connect(path, timeout=0, isolation_level=None)
        # With an exclusive lock, the write-ahead log needs no shared memory, which network file systems lack.
        self._database.executescript(
            "PRAGMA locking_mode = EXCLUSIVE; PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
            "CREATE TABLE IF NOT EXISTS entries (key PRIMARY KEY, value);"
        )

    def get(self, key: Key) -> Any:
        row = self._database.execute("SELECT value FROM entries WHERE key = ?", (key,)).fetchone()
        return row[0] if row else None

    def put(self, key: Key, value: Key) -> None:
        self._database.execute("REPLACE INTO entries VALUES (?, ?)", (key, value))

    def pop(self, key: Key) -> Any:
        if (value := self.get(key)) is not None:
            self._database.execute("DELETE FROM entries WHERE key = ?", (key,))
        return value

    def close(self) -> None:
        self._database.close()
