"""Routes, server-sent events and errors."""

import contextlib
import logging
import time
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError

from ...common.errors import Failure, RequestError, quoted
from ...common.request_limits import MAX_REQUEST_BYTES
from ..answer import Answer, Piece
from ..inference import Inference
from .body import read_body
from .requests import HttpRequest, parse_chat, parse_completion
from .responses import ChatResponder, CompletionResponder, Json, Responder

_COMPLETION_MAX_TOKENS = 16  # OpenAI's default on that route.
_ERRORS = {
    Failure.INVALID: (400, "invalid_request_error"),
    Failure.NOT_FOUND: (404, "not_found_error"),
    Failure.OVERLOADED: (429, "rate_limit_error"),
    Failure.UNAVAILABLE: (503, "service_unavailable_error"),
    Failure.INTERNAL: (500, "server_error"),
}
_EVENT_STREAM = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def make_runner(inference: Inference) -> web.AppRunner:
    routes, app = _Routes(inference), web.Application(client_max_size=MAX_REQUEST_BYTES, middlewares=[_json_errors])
    app.router.add_get("/health", routes.health)
    app.router.add_get("/v1/models", routes.models)
    app.router.add_get("/v1/models/{name:.+}", routes.model)
    app.router.add_post("/v1/completions", routes.completions)
    app.router.add_post("/v1/chat/completions", routes.chat)
    logger = logging.getLogger(__name__)
    logger.addFilter(_is_our_fault)
    return web.AppRunner(
        app,
        handler_cancellation=True,  # Or a handler would run on after its client has left.
        auto_decompress=False,  # read_body does it, and refuses in our own words.
        access_log=None,
        logger=logger,
    )


def _is_our_fault(record: logging.LogRecord) -> bool:
    """A client that does not speak HTTP gets a 400. The server's log need not hear of it."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


class _Routes:
    def __init__(self, inference: Inference) -> None:
        self._inference, self._started = inference, int(time.time())

    async def health(self, _: web.Request) -> web.Response:
        self._inference.model_info()  # Raises unless a request can be served.
        return _json({"status": "ok"})

    async def models(self, _: web.Request) -> web.Response:
        return _json({"object": "list", "data": [self._card(name) for name in self._inference.model_info().names]})

    async def model(self, http: web.Request) -> web.Response:
        return _json(self._card(http.match_info["name"]))

    async def completions(self, http: web.Request) -> web.StreamResponse:
        request = parse_completion(await read_body(http))
        return await self._answer(http, request, CompletionResponder, _COMPLETION_MAX_TOKENS)

    async def chat(self, http: web.Request) -> web.StreamResponse:
        return await self._answer(http, parse_chat(await read_body(http)), ChatResponder)

    def _card(self, name: str) -> Json:
        length = self._inference.model_info(name).max_model_len
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "tokenyard",
            "max_model_len": length,
        }

    async def _answer(
        self, http: web.Request, request: HttpRequest, kind: type[Responder], default_max_tokens: int | None = None
    ) -> web.StreamResponse:
        try:
            async with self._inference.generate(request.generate, default_max_tokens) as answer:
                if request.stream:
                    return await _stream(http, answer, kind(request, answer), request.include_usage)
                whole = Piece()
                async for piece in answer.pieces():
                    whole.extend(piece)
                return _json(kind(request, answer).whole(whole))
        except RequestError as error:
            raise RequestError(request.spellings.get(error.field, error.field), error.reason, error.failure) from None


async def _stream(http: web.Request, answer: Answer, responder: Responder, include_usage: bool) -> web.StreamResponse:
    response = web.StreamResponse(headers=_EVENT_STREAM)
    with contextlib.suppress(ConnectionError):  # The client has left.
        await response.prepare(http)
        try:
            for chunk in responder.opening():
                await response.write(_event(chunk))
            async for piece in answer.pieces():
                await response.write(_event(responder.chunk(piece)))
            last = _event(responder.usage_chunk()) if include_usage else b""
        except RequestError as error:
            last = _event(_describe(error)[1])
        await response.write_eof(last + b"data: [DONE]\n\n")
    return response


@web.middleware
async def _json_errors(
    request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        status, body = _describe(error)
        return _json(body, status, {"Retry-After": "1"} if error.failure is Failure.OVERLOADED else None)
    except web.HTTPRequestEntityTooLarge:
        status, body = _describe(RequestError("body", f"it is over the limit of {MAX_REQUEST_BYTES >> 20} MiB"), 413)
        return _json(body, status)
    except web.HTTPClientError as error:
        status, body = _describe(
            RequestError("", f"{error.reason}: {request.method} {quoted(request.path)}"), error.status
        )
        return _json(body, status, {"Allow": error.headers["Allow"]} if "Allow" in error.headers else None)


def _describe(error: RequestError, status: int | None = None) -> tuple[int, Json]:
    usual, kind = _ERRORS[error.failure]
    status = status or usual
    return status, {"error": {"message": str(error), "type": kind, "param": error.field or None, "code": status}}


def _json(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> web.Response:
    return web.Response(body=msgspec.json.encode(body), status=status, headers=headers, content_type="application/json")


def _event(body: Json) -> bytes:
    return b"data: " + msgspec.json.encode(body) + b"\n\n"
