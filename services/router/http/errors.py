"""Turns a refused request into an HTTP status and headers. Its dialect writes the body."""

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware

from ...common.errors import Failure, RequestError, quoted
from ..telemetry.request_telemetry import Telemetry
from .dialect import LOGS_ITSELF
from .request_ids import request_id
from .routing import RouteTable
from .statuses import headers_of, status_of
from .writing.responses import json_response

_PROBES = ("/health", "/ping")  # Their refusals would fill the log.


def json_errors(table: RouteTable, telemetry: Telemetry) -> Middleware:
    @web.middleware
    async def answer(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except RequestError as error:
            log(request, error)
            return respond(request, error, status_of(error), headers_of(error))
        except web.HTTPClientError as error:  # aiohttp raises these for an unknown path or a wrong method.
            log(request, RequestError("", error.reason, Failure.NOT_FOUND))
            reason = f"{error.reason}: {request.method} {quoted(request.path)}"
            if isinstance(error, web.HTTPNotFound):
                reason += f". This server has {', '.join(f'{each.method} {each.shown_path}' for each in table.routes)}"
            refusal = RequestError("", reason)
            allow = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else {}
            return respond(request, refusal, error.status, allow)

    def respond(request: web.Request, error: RequestError, status: int, headers: dict[str, str]) -> web.Response:
        return json_response(table.dialect_of(request).error_body(error, status), status, headers)

    def log(request: web.Request, error: RequestError) -> None:
        if LOGS_ITSELF not in request and not request.path.startswith(_PROBES):
            telemetry.log_refusal(request_id(request), f"{request.method} {quoted(request.path)}", error)

    return answer
