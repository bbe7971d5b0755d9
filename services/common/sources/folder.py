"""A model's files in a local folder."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from ..errors import Diagnosis


class FolderSource:
    def __init__(self, name: str, folder: Path) -> None:
        self.name = name  # As the user typed it.
        self.folder = folder

    def fetch(self, filename: str) -> Path | None:
        """Return the file's local path, or None if the model has no such file."""
        path = self.folder / filename
        return path if path.is_file() else None

    def fetch_all(self, filenames: Iterable[str]) -> list[Path | None]:
        return [self.fetch(filename) for filename in filenames]

    def read_json(self, filename: str) -> dict[str, Any] | None:
        path = self.fetch(filename)
        if path is None:
            return None
        try:
            content = json.loads(path.read_bytes())  # From bytes, json honours a byte-order mark, and UTF-16.
        except json.JSONDecodeError as error:
            because = f"it is not valid JSON: {error.msg} at line {error.lineno}, column {error.colno}"
        except (OSError, ValueError, RecursionError) as error:
            because = str(error)
        else:
            if isinstance(content, dict):
                return content
            because = "it does not hold a JSON object"
        raise Diagnosis(
            f"cannot read {filename}",
            where=f"reading {self.name}",
            because=because,
            fix=f"correct {path}, or download it again",
        )
