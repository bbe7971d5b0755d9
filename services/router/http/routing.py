"""The server's table of routes. It tells the middlewares which dialect a request speaks, and if it needs a key."""

from collections.abc import Iterable

from aiohttp import web

from .dialect import Dialect
from .route import Route


class RouteTable:
    """A request is looked up by the route that aiohttp matched, so no other way to write a path avoids its key."""

    def __init__(self, app: web.Application, default_dialect: Dialect) -> None:
        self.entries: list[tuple[Route, Dialect]] = []
        self._app, self._default_dialect = app, default_dialect
        self._dialects: dict[web.AbstractResource | None, Dialect] = {}
        self._keyless: set[web.AbstractResource | None] = set()

    def add(self, routes: Iterable[Route], dialect: Dialect | None = None) -> None:
        dialect = dialect or self._default_dialect
        for route in routes:
            (added,) = self._app.add_routes([web.route(route.method, route.path, route.handler)])
            self.entries.append((route, dialect))
            self._dialects[added.resource] = dialect
            if not route.needs_key:
                self._keyless.add(added.resource)

    @property
    def routes(self) -> list[Route]:
        return [route for route, _ in self.entries]

    def dialect_of(self, http: web.Request) -> Dialect:
        return self._dialects.get(http.match_info.route.resource, self._default_dialect)

    def needs_key(self, http: web.Request) -> bool:
        return http.match_info.route.resource not in self._keyless
