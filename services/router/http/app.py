"""Routes, and how their answers are sent."""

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
from ...common.errors import RequestError
from ...common.lifecycle.reporter import Reporter
from ...common.net.api_keys import ApiKeys
from ...common.requests.limits import MAX_REQUEST_BYTES, MAX_TEXT_BYTES
from ...common.settings.router import RouterSettings
from ...protocol.inference_pb2 import DetokenizeRequest, GetModelInfoResponse
from ..answer import Generation
from ..inference import Inference
from ..media.memory import Claim
from ..wholes import gather_wholes
from . import declarations as declared
from .access import allow_origins, require_key
from .body import decode_json, read_body
from .declarations import Json
from .errors import IS_OBSERVED, describe_error, json_errors
from .events import PieceEvents, event, long_events
from .ignored import IgnoredFields
from .long_json import json_response, respond, write_in_turns
from .openapi import Route, describe_api
from .page import add_page
from .request_ids import return_ids, settle_id
from .requests import HttpRequest, parse_chat, parse_completion, parse_detokenize, parse_tokenize, respell
from .responses import ChatResponder, CompletionResponder, Responder, distinct_name

T = TypeVar("T")

SECONDS_FOR_LAST_WRITES = 0.5

_COMPLETION_MAX_TOKENS = 16  # OpenAI's default on that route.
_MOST_BYTES_ON_THE_LOOP = 32 * 1024  # Longer bodies are parsed on a thread. Short messages take a millisecond a KiB.
_UNSENT_BYTES = 64 * 1024
_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"
_EVENT_STREAM = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


def make_runner(
    inference: Inference, metrics: CollectorRegistry, settings: RouterSettings, reporter: Reporter
) -> web.AppRunner:
    ignored = IgnoredFields(functools.partial(reporter.log, "warning"))
    routes = _Routes(inference, metrics, bool(settings.api_key), ignored).table
    app = web.Application(middlewares=[json_errors(inference)])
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
        self._aside = ThreadPoolExecutor(1)  # For large bodies. The streams get turns meanwhile.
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
        return json_response({"version": __version__})

    async def openapi(self, _: web.Request) -> web.Response:
        self._document = self._document or msgspec.json.encode(describe_api(self.table, self._has_key))
        return json_response(msgspec.Raw(self._document))

    async def health(self, _: web.Request) -> web.Response:
        self._inference.check_ready()
        return json_response({"status": "ok"})

    async def live(self, _: web.Request) -> web.Response:
        """The event loop that answers this does all of a router's work."""
        return json_response({"status": "ok"})

    async def metrics(self, _: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self._metrics), headers={"Content-Type": _PROMETHEUS_TEXT})

    async def status(self, _: web.Request) -> web.Response:
        return json_response(MessageToDict(self._inference.status(), True, preserving_proto_field_name=True))

    async def models(self, _: web.Request) -> web.Response:
        cards = [self._card(name, model) for model in self._inference.models() for name in model.names]
        return json_response({"object": "list", "data": cards})

    async def model(self, http: web.Request) -> web.Response:
        name = http.match_info["name"]
        return json_response(self._card(name, self._inference.model_info(name)))

    async def tokenize(self, http: web.Request) -> web.Response:
        request, with_texts = await self._read(http, parse_tokenize, MAX_REQUEST_BYTES)
        with _respelled({}):
            ids = await self._inference.tokenize(request)
        table = await self._inference.token_bytes(request.model) if with_texts else None
        return json_response(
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
            return json_response({"prompt": await self._inference.detokenize(request)})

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
        own_id, seconds, http[IS_OBSERVED] = settle_id(http), request.fields.timeout, True
        return self._inference.generate(request.prompts, http.headers, default_max_tokens, seconds, own_id)

    async def _read(self, http: web.Request, parse: Callable[[Any, IgnoredFields], T], most: int) -> T:
        def read() -> T:
            value = decode_json(body)
            settle_id(http, value.get("request_id") if isinstance(value, dict) else None)  # Even if it is refused.
            return parse(value, self._ignored)

        claim = Claim(self._inference.memory)
        try:
            body = await read_body(http, most, claim)
            if len(body) <= _MOST_BYTES_ON_THE_LOOP:
                return read()
            return await asyncio.get_running_loop().run_in_executor(self._aside, read)
        except RequestError as error:
            self._inference.count_refusal(error)
            raise
        finally:
            body = b""  # An error's traceback would keep it until the next collection.
            claim.release()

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
        return await respond(http, responder.whole(await gather_wholes(generation)))

    async def _stream(
        self, http: web.Request, generation: Generation, responder: Responder[Any], spellings: dict[str, str]
    ) -> web.StreamResponse:
        response = web.StreamResponse(headers=_EVENT_STREAM)
        with contextlib.suppress(ConnectionError):  # The client has left.
            await response.prepare(http)
            _bound_send_buffer(http)
            try:
                if opening := responder.opening():
                    await write_in_turns(response, long_events(opening))
                events_of = PieceEvents(responder).of
                async for answer, piece in generation.pieces():
                    events = events_of(answer, piece)
                    await (response.write(events) if isinstance(events, bytes) else write_in_turns(response, events))
                last = event(responder.usage_chunk()) if responder.include_usage else b""
            except RequestError as error:
                last = event(describe_error(respell(error, spellings))[1])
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
