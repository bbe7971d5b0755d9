"""The dialect's routes. Each reads a body, calls `Inference` or the store, and formats what comes back."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncIterator, Iterable, Sequence

from aiohttp import web
from msgspec.json import encode

from ....common.errors import RequestError, quoted
from ....common.requests.limits import MAX_REQUEST_BYTES
from ....common.settings.router import RouterSettings
from ....protocol.inference_pb2 import TokenizeRequest
from ...records.request import RequestRecord
from ...records.unstreamed import gather_answers
from ...requests.inference import Inference
from ..dialect import API_KEY, DEFAULT_SETTINGS, Dialect
from ..reading.json_types import Json
from ..reading.reader import BodyReader
from ..request_ids import request_id
from ..route import Route
from ..translation.events import BYTES_PER_LOGPROB, encode_event, events_of, send_encoded_events, send_named_events
from ..translation.names import client_names
from ..writing.responses import json_response
from .background import BackgroundResponse
from .declarations import ResponsesRequest
from .errors import ErrorResponse, describe_error, not_stored
from .requests import ParsedRequest, parse_body, translate
from .response import ResponseWriter
from .store import Key, ResponseStore, StoredItem, StoredResponse
from .truncation import drop_oldest_turns

_ONE = "/v1/responses/{response_id}"


class Responses(Dialect):
    error_schema = ErrorResponse

    def __init__(self, inference: Inference, reader: BodyReader, settings: RouterSettings = DEFAULT_SETTINGS) -> None:
        super().__init__(inference, reader, settings)
        self._store = ResponseStore(settings.response_store_size)
        self._running: dict[Key, BackgroundResponse] = {}

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/v1/responses", self.create_response, "The next turn, as output items.", ResponsesRequest),
            Route("POST", "/v1/responses/input_tokens", self.input_tokens, "The prompt's length.", ResponsesRequest),
            Route("GET", _ONE, self.get_response, "A stored response, or one that runs in the background."),
            Route("DELETE", _ONE, self.delete_response, "Forget a stored response."),
            Route("POST", f"{_ONE}/cancel", self.cancel_response, "Stop a response that runs in the background."),
        ]

    def error_body(self, error: RequestError, status: int) -> Json:
        return {"error": describe_error(error)}

    async def create_response(self, http: web.Request) -> web.StreamResponse:
        parsed = await self._parse(http)
        # A client chooses its request's id, and may repeat it. A response's id must be new, and hard to guess.
        request_id(http, random := uuid.uuid4().hex)
        key = _key(http, f"resp_{random}")
        try:
            with client_names(parsed.aliases):
                if parsed.truncates:
                    await drop_oldest_turns(parsed.request, self.inference)
                return await (self._run_in_background if parsed.background else self._run)(http, parsed, key)
        except RequestError as error:
            if not (error.overflow and parsed.stream):
                raise
            # Codex compacts its history only if it learns of a full context from an event.
            writer = ResponseWriter(key.id, parsed, None)
            writer.begin()
            writer.fail(error)
            return await send_encoded_events(http, _each_of(map(encode_event, writer.take_events())))

    async def input_tokens(self, http: web.Request) -> web.Response:
        parsed = await self._parse(http)
        request = parsed.request
        with client_names(parsed.aliases):
            if parsed.truncates:
                await drop_oldest_turns(request, self.inference)
            prompt = TokenizeRequest(model=request.model, messages=request.messages, chat=request.chat)
            count = len(await self.inference.tokenize(prompt))
        return json_response({"object": "response.input_tokens", "input_tokens": count})

    async def get_response(self, http: web.Request) -> web.StreamResponse:
        key = _key(http, http.match_info["response_id"])
        running = self._running.get(key)
        if http.query.get("stream", "").lower() not in ("true", "1"):
            return json_response(running.writer.response) if running else _as_response(self._find(key))
        start = _first_event(http)
        if running and running.keeps_events:
            return await send_encoded_events(http, running.follow(start))
        if running or not (events := self._find(key).events):
            raise RequestError("stream", "it needs a response that was made with both background and stream")
        return await send_encoded_events(http, _each_of(events[start:]))

    async def delete_response(self, http: web.Request) -> web.Response:
        key = await self._stop(http)
        self._find(key)
        self._store.delete(key)
        return json_response({"id": key.id, "object": "response", "deleted": True})

    async def cancel_response(self, http: web.Request) -> web.Response:
        """One that has already ended stays as it is."""
        return _as_response(self._find(await self._stop(http)))

    async def _parse(self, http: web.Request) -> ParsedRequest:
        body = await self.read(http, parse_body, MAX_REQUEST_BYTES)
        with self.reader.before_admission() as reservation:
            previous = body.fields.previous_response_id
            earlier = self._find(_key(http, previous), "previous_response_id").items if previous else ()
            referred = {index: self._find_item(_key(http, id), index) for index, id in body.references.items()}
            size = sum(len(item.json) for item in (*earlier, *referred.values(), *body.encoded_items))
            if size > MAX_REQUEST_BYTES:
                raise RequestError(
                    "input", f"with its stored items, it is over the limit of {MAX_REQUEST_BYTES >> 20} MiB"
                )
            reservation.grow(size := size + sum(map(len, body.repeated.values())))
            return await self.reader.work_on(size, lambda: translate(body, earlier, referred, self.reader.ignored))

    @contextlib.asynccontextmanager
    async def _generate(self, http: web.Request, parsed: ParsedRequest) -> AsyncIterator[RequestRecord]:
        async with self.generate(http, [parsed.request], "resp_", seconds=parsed.timeout) as record:
            record.reservation.grow(parsed.held_bytes)
            yield record

    async def _run(self, http: web.Request, parsed: ParsedRequest, key: Key) -> web.StreamResponse:
        async with self._generate(http, parsed) as record:
            writer = ResponseWriter(key.id, parsed, record)
            if parsed.stream:
                return await send_named_events(http, self._stored_at_the_end(key, parsed, writer, record))
            (answer,) = await gather_answers(record)
            logprobs = len(answer.logprobs) * (1 + record.sampling.logprobs)
            await self.reader.work_on(BYTES_PER_LOGPROB * logprobs, lambda: writer.push(answer))
            self._keep(key, parsed, writer)
            return json_response(writer.response)

    async def _stored_at_the_end(
        self, key: Key, parsed: ParsedRequest, writer: ResponseWriter, record: RequestRecord
    ) -> AsyncIterator[list[Json]]:
        """The response is stored before its last event is sent, since a client may refer to it at once."""
        async for batch in events_of(record, writer, parsed.aliases):
            if writer.has_ended:
                self._keep(key, parsed, writer)
            yield batch

    async def _run_in_background(self, http: web.Request, parsed: ParsedRequest, key: Key) -> web.StreamResponse:
        admission = contextlib.AsyncExitStack()
        record = await admission.enter_async_context(self._generate(http, parsed))
        writer = ResponseWriter(key.id, parsed, record)

        def finish(events: list[bytes]) -> None:
            del self._running[key]
            self._keep(key, parsed, writer, events)

        running = self._running[key] = BackgroundResponse(admission, record, writer, parsed, finish)
        if parsed.stream:
            return await send_encoded_events(http, running.follow(0))
        return json_response(writer.response)

    def _keep(self, key: Key, parsed: ParsedRequest, writer: ResponseWriter, events: Sequence[bytes] = ()) -> None:
        if parsed.history is not None:
            self._store.put(key, StoredResponse(encode(writer.response), (*parsed.history, *writer.output), events))

    async def _stop(self, http: web.Request) -> Key:
        key = _key(http, http.match_info["response_id"])
        if running := self._running.get(key):
            await running.cancel()
        return key

    def _find(self, key: Key, field: str = "response_id") -> StoredResponse:
        if key in self._running:
            raise RequestError(field, f"{quoted(key.id)} is still running")
        if (response := self._store.get(key)) is None:
            raise not_stored(field, key.id)
        return response

    def _find_item(self, key: Key, index: int) -> StoredItem:
        if (item := self._store.get_item(key)) is None:
            raise not_stored(f"input[{index}].id", key.id)
        return item


def _key(http: web.Request, id: str) -> Key:
    return Key(http.get(API_KEY, ""), id)


def _as_response(stored: StoredResponse) -> web.Response:
    return web.Response(body=stored.json, content_type="application/json")


def _first_event(http: web.Request) -> int:
    given = http.query.get("starting_after", "-1")
    try:
        return max(0, int(given) + 1)
    except ValueError:
        raise RequestError("starting_after", f"it must be an integer, not {quoted(given)}") from None


async def _each_of(events: Iterable[bytes]) -> AsyncIterator[bytes]:
    for event in events:
        yield event
        await asyncio.sleep(0)
