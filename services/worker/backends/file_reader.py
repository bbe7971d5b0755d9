"""For a back end whose matrices are in host memory, and which can fill them straight from local files."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from ...common.sources import LocalFile
from .dtypes import DType
from .ops import Matrix


class FileRows(NamedTuple):
    """Rows that follow each other in a file. The matrix keeps as many of their columns as it has inputs."""

    file: LocalFile
    offset: int
    row_bytes: int
    rows: int
    first_column: int
    dtype: DType


class Digest(Protocol):
    def update(self, rows: memoryview, /) -> None: ...

    def hexdigest(self) -> str: ...


class FileReader(Protocol):
    """A back end that has one also lets different threads write different weights at once."""

    cores: int

    def read(
        self, matrix: Matrix, place: int, sources: Sequence[FileRows], progress: Callable[[int], None]
    ) -> list[str]:
        """Fill a plain matrix, or that place in a stack, with the sources' rows in turn. Return a digest of each.

        The sources must have one type, and keep the same columns.
        """
        ...

    def new_digest(self) -> Digest:
        """For rows that come another way. It gives what `read` would."""
        ...
