"""One route, as both the server and /openapi.json need it."""

import re
from typing import Literal, NamedTuple

from aiohttp.typedefs import Handler

from .reading.declaration import Declaration


class Route(NamedTuple):
    method: Literal["GET", "POST", "DELETE"]
    path: str  # In aiohttp's syntax.
    handler: Handler
    summary: str
    body: type[Declaration] | None = None
    needs_key: bool = True
    media_type: str = "application/json"

    @property
    def shown_path(self) -> str:
        """With {name} where aiohttp has {name:pattern}."""
        return re.sub(r":[^}]*", "", self.path)
