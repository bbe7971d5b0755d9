"""One route, as both the server and /openapi.json need it."""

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
