"""Routes, server-sent events and errors."""

import contextlib
import logging
import socket
import time
from collections.abc import Callable
from typing import Any

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from google.protobuf.json_format import MessageToDict
from prometheus_client import CollectorRegistry, generate_latest

from ...common.api_keys import ApiKeys
from ...common.errors import Failure, RequestError, quoted
from ...common.request_limits import MAX_REQUEST_BYTES
from ...common.settings import RouterSettings
from ...protocol.inference_pb2 import GetModelInfoResponse
from ..answer import Answer, Piece
from ..inference import Inference
from .access import Handler, allow_origins, require_key
from .body import read_body
from .requests import HttpRequest, parse_chat, parse_completion
from .responses import ChatResponder, CompletionResponder, Json, Responder

SECONDS_FOR_LAST_WRITES = 0.5

_COMPLETION_MAX_TOKENS = 16  # OpenAI's default on that route.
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
_UNSENT_BYTES = 64 * 1024
_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_EVENT_STREAM = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def make_runner(inference: Inference, metrics: CollectorRegistry, settings: RouterSettings) -> web.AppRunner:
    routes = _Routes(inference, metrics)
    app = web.Application(client_max_size=MAX_REQUEST_BYTES, middlewares=[_json_errors])
    for_probes = {"/health": routes.health, "/health/live": routes.live, "/metrics": routes.metrics}
    open_routes = {app.router.add_get(path, handler).resource for path, handler in for_probes.items()}
    if settings.allowed_origins:
        allow_origins(app, settings.allowed_origins.split(","))
    if settings.api_key:
        app.middlewares.append(require_key(ApiKeys(settings.api_key), open_routes, inference.count_refusal))
    app.router.add_get("/status", routes.status)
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
        shutdown_timeout=SECONDS_FOR_LAST_WRITES,
    )


def _is_our_fault(record: logging.LogRecord) -> bool:
    """A client that does not speak HTTP gets a 400. The server's log need not hear of it."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)


class _Routes:
    def __init__(self, inference: Inference, metrics: CollectorRegistry) -> None:
        self._inference, self._metrics, self._started = inference, metrics, int(time.time())

    async def health(self, _: web.Request) -> web.Response:
        self._inference.check_ready()
        return _json({"status": "ok"})

    async def live(self, _: web.Request) -> web.Response:
        """The event loop that answers this does all of a router's work."""
        return _json({"status": "ok"})

    async def metrics(self, _: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self._metrics), headers={"Content-Type": _PROMETHEUS_TEXT})

    async def status(self, _: web.Request) -> web.Response:
        return _json(MessageToDict(self._inference.status(), True, preserving_proto_field_name=True))

    async def models(self, _: web.Request) -> web.Response:
        cards = [self._card(name, model) for model in self._inference.models() for name in model.names]
        return _json({"object": "list", "data": cards})

    async def model(self, http: web.Request) -> web.Response:
        name = http.match_info["name"]
        return _json(self._card(name, self._inference.model_info(name)))

    async def completions(self, http: web.Request) -> web.StreamResponse:
        request = await self._read(http, parse_completion)
        return await self._answer(http, request, CompletionResponder, _COMPLETION_MAX_TOKENS)

    async def chat(self, http: web.Request) -> web.StreamResponse:
        return await self._answer(http, await self._read(http, parse_chat), ChatResponder)

    async def _read(self, http: web.Request, parse: Callable[[bytes], HttpRequest]) -> HttpRequest:
        try:
            return parse(await read_body(http))
        except RequestError as error:
            self._inference.count_refusal(error)
            raise

    def _card(self, name: str, model: GetModelInfoResponse) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "tokenyard",
            "max_model_len": model.max_model_len,
        }

    async def _answer(
        self, http: web.Request, request: HttpRequest, kind: type[Responder], max_tokens: int | None = None
    ) -> web.StreamResponse:
        try:
            async with self._inference.generate(request.generate, http.headers, max_tokens, request.timeout) as answer:
                if request.stream:
                    return await _stream(http, answer, kind(request, answer), request.include_usage)
                whole = Piece()
                async for piece in answer.pieces():
                    whole.extend(piece)
                return _json(kind(request, answer).whole(whole))
        except RequestError as error:
            field = request.spellings.get(error.field, error.field)
            raise RequestError(field, error.reason, error.failure, error.retry_after) from None


async def _stream(http: web.Request, answer: Answer, responder: Responder, include_usage: bool) -> web.StreamResponse:
    response = web.StreamResponse(headers=_EVENT_STREAM)
    with contextlib.suppress(ConnectionError):  # The client has left.
        await response.prepare(http)
        _bound_send_buffer(http)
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


def _bound_send_buffer(http: web.Request) -> None:
    """Or the kernel would hold megabytes for a reader that has stopped, before we heard of it."""
    if http.transport and (connection := http.transport.get_extra_info("socket")):
        with contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _UNSENT_BYTES)


@web.middleware
async def _json_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except RequestError as error:
        status, body = _describe(error)
        retry = {"Retry-After": str(error.retry_after)} if error.retry_after else {}
        return _json(body, status, _ERROR_HEADERS.get(error.failure, retry))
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
