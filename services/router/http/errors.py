"""A failure, as an HTTP status with OpenAI's JSON."""

from aiohttp import web
from aiohttp.typedefs import Middleware

from ...common.errors import Failure, RequestError, quoted
from ..inference import Inference
from .access import Handler
from .body import TooLarge
from .declarations import Json
from .long_json import json_response
from .request_ids import settle_id

IS_OBSERVED = web.RequestKey("is_observed", bool)  # Its own observation logs how it ends.

_ERRORS = {
    Failure.INVALID: (400, "invalid_request_error"),
    Failure.NOT_FOUND: (404, "not_found_error"),
    Failure.UNAUTHENTICATED: (401, "authentication_error"),
    Failure.OVERLOADED: (429, "rate_limit_error"),
    Failure.DEADLINE: (504, "timeout_error"),
    Failure.UNAVAILABLE: (503, "service_unavailable_error"),
    Failure.INTERNAL: (500, "server_error"),
}
_ERROR_HEADERS = {
    Failure.UNAUTHENTICATED: {"WWW-Authenticate": "Bearer"},
    # OpenAI's clients would send these again, to crash more workers or to miss the deadline by more.
    Failure.INTERNAL: {"X-Should-Retry": "false"},
    Failure.DEADLINE: {"X-Should-Retry": "false"},
}


def json_errors(inference: Inference) -> Middleware:
    @web.middleware
    async def answer(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            return await handler(request)
        except RequestError as error:
            log(request, error)
            status, body = describe_error(error, 413 if isinstance(error, TooLarge) else None)
            retry = {"Retry-After": str(error.retry_after)} if error.retry_after else {}
            return json_response(body, status, _ERROR_HEADERS.get(error.failure, retry))
        except web.HTTPClientError as error:
            reason = f"{error.reason}: {request.method} {quoted(request.path)}"
            log(request, RequestError("", error.reason, Failure.NOT_FOUND))
            status, body = describe_error(RequestError("", reason), error.status)
            return json_response(body, status, {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None)

    def log(http: web.Request, error: RequestError) -> None:
        if IS_OBSERVED not in http and not http.path.startswith("/health"):  # Probes would fill the log.
            inference.log_refusal(settle_id(http), f"{http.method} {quoted(http.path)}", error)

    return answer


def describe_error(error: RequestError, status: int | None = None) -> tuple[int, Json]:
    usual, kind = _ERRORS[error.failure]
    status = status or usual
    return status, {"error": {"message": str(error), "type": kind, "param": error.field or None, "code": status}}
