"""Who may call the HTTP API: the check of API keys, and CORS."""

from collections.abc import Callable

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from ...common.errors import RequestError
from ...common.net.api_keys import ApiKeys
from .dialect import API_KEY
from .routing import RouteTable


def require_key(keys: ApiKeys, table: RouteTable, on_refusal: Callable[[RequestError], None]) -> Middleware:
    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        if not table.needs_key(request):
            return await handler(request)
        shown = (request.headers.get("Authorization", ""), table.dialect_of(request).authorization(request))
        for authorization in [*filter(None, shown)] or [""]:
            if (refusal := keys.refusal(authorization)) is None:
                request[API_KEY] = authorization.partition(" ")[2].strip()
                return await handler(request)
        assert refusal
        on_refusal(refusal)
        raise refusal

    return check


def allow_origins(app: web.Application, origins: list[str]) -> None:
    """Call it before `require_key` is added: a browser's preflight carries no key."""

    def is_allowed(request: web.Request) -> bool:
        return "Origin" in request.headers and ("*" in origins or request.headers["Origin"] in origins)

    @web.middleware
    async def preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method != "OPTIONS" or not is_allowed(request):
            return await handler(request)
        headers = {"Access-Control-Allow-Methods": "GET, POST, DELETE", "Access-Control-Max-Age": "600"}
        if (asked := request.headers.get("Access-Control-Request-Headers", "")).isascii():
            headers["Access-Control-Allow-Headers"] = asked
        return web.Response(status=204, headers=headers)

    async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.add("Vary", "Origin")
        if is_allowed(request):
            response.headers["Access-Control-Allow-Origin"] = "*" if "*" in origins else request.headers["Origin"]
            response.headers["Access-Control-Expose-Headers"] = "Retry-After, X-Request-Id"

    app.middlewares.append(preflight)
    app.on_response_prepare.append(add_headers)
