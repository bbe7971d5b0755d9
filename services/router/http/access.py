"""Who may call the HTTP API: the holders of a key, and the pages of allowed origins."""

from collections.abc import Awaitable, Callable

from aiohttp import web
from aiohttp.typedefs import Middleware

from ...common.errors import RequestError
from ...common.net.api_keys import ApiKeys

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


def require_key(
    keys: ApiKeys, open_routes: set[web.AbstractResource | None], on_refusal: Callable[[RequestError], None]
) -> Middleware:
    """It goes by the route that matched, so no spelling of a path slips past, and a new route starts out guarded."""

    @web.middleware
    async def check(request: web.Request, handler: Handler) -> web.StreamResponse:
        is_open = request.match_info.route.resource in open_routes
        if not is_open and (refusal := keys.refusal(request.headers.get("Authorization", ""))):
            on_refusal(refusal)
            raise refusal
        return await handler(request)

    return check


def allow_origins(app: web.Application, origins: list[str]) -> None:
    """Call it before `require_key` is added: a browser's preflight carries no key."""

    def is_allowed(request: web.Request) -> bool:
        return "Origin" in request.headers and ("*" in origins or request.headers["Origin"] in origins)

    @web.middleware
    async def preflight(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.method != "OPTIONS" or not is_allowed(request):
            return await handler(request)
        headers = {"Access-Control-Allow-Methods": "GET, POST", "Access-Control-Max-Age": "600"}
        if (asked := request.headers.get("Access-Control-Request-Headers", "")).isascii():
            headers["Access-Control-Allow-Headers"] = asked
        return web.Response(status=204, headers=headers)

    async def label(request: web.Request, response: web.StreamResponse) -> None:
        response.headers.add("Vary", "Origin")
        if is_allowed(request):
            response.headers["Access-Control-Allow-Origin"] = "*" if "*" in origins else request.headers["Origin"]
            response.headers["Access-Control-Expose-Headers"] = "Retry-After, X-Request-Id"

    app.middlewares.append(preflight)
    app.on_response_prepare.append(label)
