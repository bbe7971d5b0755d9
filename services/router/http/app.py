"""Routes, server-sent events and errors."""

import asyncio
import contextlib
import functools
import logging
import socket
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from google.protobuf.json_format import MessageToDict
from prometheus_client import CollectorRegistry, generate_latest

from ... import __version__
from ...common.api_keys import ApiKeys
from ...common.errors import Failure, RequestError, quoted
from ...common.reporter import Reporter
from ...common.request_limits import MAX_REQUEST_BYTES, MAX_TEXT_BYTES
from ...common.settings import RouterSettings
from ...protocol.inference_pb2 import DetokenizeRequest, GetModelInfoResponse
from ..answer import Generation, Piece
from ..inference import Inference
from ..media.memory import Claim
from . import declarations as declared
from .access import Handler, allow_origins, require_key
from .body import LARGE_BODY_BYTES, TooLarge, read_body
from .declarations import Json
from .events import PieceEvents, event
from .ignored import IgnoredFields
from .openapi import Route, describe_api
from .page import add_page
from .request_ids import return_ids, settle_id
from .requests import HttpRequest, parse_chat, parse_completion, parse_detokenize, parse_tokenize, respell
from .responses import ChatResponder, CompletionResponder, Responder, distinct_name

T = TypeVar("T")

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
_MANY_LOGPROBS = 512  # Tokens. Formatting more would hold up the streams.
_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_EVENT_STREAM = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def make_runner(
    inference: Inference, metrics: CollectorRegistry, settings: RouterSettings, reporter: Reporter
) -> web.AppRunner:
    ignored = IgnoredFields(functools.partial(reporter.log, "warning"))
    routes = _Routes(inference, metrics, bool(settings.api_key), ignored).table
    app = web.Application(middlewares=[_json_errors])
    open_routes = add_page(app)
    for route in routes:
        added = (app.router.add_post if route.body else app.router.add_get)(route.path, route.handler)
        open_routes |= {added.resource} if route.is_open else set()
    return_ids(app, always=settings.enable_request_id_headers)
    if settings.allowed_origins:
        allow_origins(app, settings.allowed_origins.split(","))
    if settings.api_key:
        app.middlewares.append(require_key(ApiKeys(settings.api_key), open_routes, inference.count_refusal))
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
    def __init__(self, inference: Inference, metrics: CollectorRegistry, has_key: bool, ignored: IgnoredFields) -> None:
        self._ignored = ignored
        self._inference, self._metrics, self._started = inference, metrics, int(time.time())
        self._aside = ThreadPoolExecutor(1)  # For large bodies, in and out. The streams get turns meanwhile.
        self.table = [
            Route("/v1/chat/completions", self.chat, "The next turn of a conversation.", declared.ChatRequest),
            Route("/v1/completions", self.completions, "Continuations of prompts.", declared.CompletionRequest),
            Route("/v1/models", self.models, "The served names."),
            Route("/v1/models/{name:.+}", self.model, "One served name."),
            Route("/tokenize", self.tokenize, "The token ids of a prompt or of messages.", declared.TokenizeRequest),
            Route("/detokenize", self.detokenize, "The text of token ids.", declared.DetokenizeRequest),
            Route("/version", self.version, "Tokenyard's version."),
            Route("/openapi.json", self.openapi, "This document."),
            Route("/status", self.status, "The models, workers and tokenizers, and how busy they are."),
            Route("/health", self.health, "A request can be served.", is_open=True),
            Route("/health/live", self.live, "The router runs.", is_open=True),
            Route("/metrics", self.metrics, "Figures for Prometheus.", is_open=True, media_type="text/plain"),
        ]
        self._has_key, self._document = has_key, b""

    async def version(self, _: web.Request) -> web.Response:
        return _json({"version": __version__})

    async def openapi(self, _: web.Request) -> web.Response:
        self._document = self._document or msgspec.json.encode(describe_api(self.table, self._has_key))
        return _json(msgspec.Raw(self._document))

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

    async def tokenize(self, http: web.Request) -> web.Response:
        request, with_texts = await self._read(http, parse_tokenize, MAX_REQUEST_BYTES)
        with _respelled({}):
            ids = await self._inference.tokenize(request)
        table = await self._inference.token_bytes(request.model) if with_texts else None
        return _json(
            {
                "count": len(ids),
                "max_model_len": self._inference.model_info(request.model).max_model_len,
                "tokens": ids,
                "token_strs": None if table is None else [distinct_name(table[token]) for token in ids],
            }
        )

    async def detokenize(self, http: web.Request) -> web.Response:
        request = await self._read(http, parse_detokenize, MAX_TEXT_BYTES)
        with _respelled({"token_ids": "tokens"}):
            return _json({"prompt": await self._inference.detokenize(request)})

    async def completions(self, http: web.Request) -> web.StreamResponse:
        request = await self._read(http, parse_completion, MAX_TEXT_BYTES)
        fields, prompts = request.fields, request.prompts
        if fields.echo:
            self._inference.check_text(prompts[0].model, "echo")
        with _respelled(request.spellings):
            async with self._generate(http, request, _COMPLETION_MAX_TOKENS) as made:
                echoes = await self._echoes(request, made) if fields.echo else []
                return await self._respond(http, request, made, CompletionResponder(fields, made, echoes))

    async def chat(self, http: web.Request) -> web.StreamResponse:
        request = await self._read(http, parse_chat, MAX_REQUEST_BYTES)
        with _respelled(request.spellings):
            async with self._generate(http, request) as made:
                return await self._respond(http, request, made, ChatResponder(request.fields, made))

    def _generate(
        self, http: web.Request, request: HttpRequest[Any], default_max_tokens: int | None = None
    ) -> contextlib.AbstractAsyncContextManager[Generation]:
        own_id, seconds = settle_id(http, request.fields.request_id), request.fields.timeout
        return self._inference.generate(request.prompts, http.headers, default_max_tokens, seconds, own_id)

    async def _read(self, http: web.Request, parse: Callable[[bytes, IgnoredFields], T], most: int) -> T:
        claim = Claim(self._inference.memory)
        try:
            body = await read_body(http, most, claim)
            if len(body) > LARGE_BODY_BYTES:
                return await self._set_aside(lambda: parse(body, self._ignored))
            return parse(body, self._ignored)
        except RequestError as error:
            self._inference.count_refusal(error)
            raise
        finally:
            body = b""  # An error's traceback would keep it until the next collection.
            claim.release()

    async def _set_aside(self, work: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._aside, work)

    async def _echoes(self, request: HttpRequest[declared.CompletionRequest], generation: Generation) -> list[str]:
        """The text of each prompt, as far as it was kept."""
        texts = []
        for given, answer in zip(request.prompts, generation.answers[:: generation.n], strict=True):
            if given.prompt and not answer.prompt.is_cut:
                texts.append(given.prompt)
            else:
                kept = DetokenizeRequest(model=answer.prompt.model, token_ids=answer.prompt.work.prompt_ids)
                texts.append(await self._inference.detokenize(kept))
        return texts

    def _card(self, name: str, model: GetModelInfoResponse) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "tokenyard",
            "max_model_len": model.max_model_len,
        }

    async def _respond(
        self, http: web.Request, request: HttpRequest[Any], generation: Generation, responder: Responder[Any]
    ) -> web.StreamResponse:
        if request.fields.stream:
            # In a task of its own, or each token would resume every handler and middleware above it.
            return await asyncio.create_task(self._stream(http, generation, responder, request.spellings))
        wholes = [Piece() for _ in generation.answers]
        async for answer, piece in generation.pieces():
            wholes[answer.index].extend(piece)
        scored = sum(len(each.prompt_logprobs) + len(wholes[each.index].logprobs) for each in generation.answers)
        if scored > _MANY_LOGPROBS:
            return await self._set_aside(lambda: _json(responder.whole(wholes)))
        return _json(responder.whole(wholes))

    async def _stream(
        self, http: web.Request, generation: Generation, responder: Responder[Any], spellings: dict[str, str]
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers=_EVENT_STREAM)
        with contextlib.suppress(ConnectionError):  # The client has left.
            await response.prepare(http)
            _bound_send_buffer(http)
            try:
                if opening := responder.opening():
                    await response.write(b"".join(map(event, opening)))
                events_of = PieceEvents(responder).of
                async for answer, piece in generation.pieces():
                    if len(answer.prompt_logprobs) > _MANY_LOGPROBS:
                        await response.write(await self._set_aside(functools.partial(events_of, answer, piece)))
                    else:
                        await response.write(events_of(answer, piece))
                last = event(responder.usage_chunk()) if responder.include_usage else b""
            except RequestError as error:
                last = event(_describe(respell(error, spellings))[1])
            await response.write_eof(last + b"data: [DONE]\n\n")
        return response


@contextlib.contextmanager
def _respelled(spellings: dict[str, str]) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise respell(error, spellings) from None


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
        status, body = _describe(error, 413 if isinstance(error, TooLarge) else None)
        retry = {"Retry-After": str(error.retry_after)} if error.retry_after else {}
        return _json(body, status, _ERROR_HEADERS.get(error.failure, retry))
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
