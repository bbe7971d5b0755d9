"""The dialect's routes. Each reads a body, calls `Inference`, and formats what comes back."""

from aiohttp import web

from ....common.errors import RequestError
from ....common.requests.limits import MAX_REQUEST_BYTES
from ...records.unstreamed import gather_answers
from ..dialect import Dialect
from ..reading.json_types import Json
from ..route import Route
from ..translation.events import events_of, send_named_events
from ..translation.names import client_names
from ..writing.responses import json_response
from .declarations import CountTokensRequest, MessagesRequest
from .errors import ErrorResponse, describe_error
from .message import MessageWriter
from .requests import parse_count_tokens, parse_messages


class Anthropic(Dialect):
    error_schema = ErrorResponse

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/v1/messages", self.messages, "The next turn, in Anthropic's format.", MessagesRequest),
            Route("POST", "/v1/messages/count_tokens", self.count_tokens, "The prompt's length.", CountTokensRequest),
        ]

    def error_body(self, error: RequestError, status: int) -> Json:
        return describe_error(error, status)

    async def messages(self, http: web.Request) -> web.StreamResponse:
        request, aliases, stream, timeout = await self.read(http, parse_messages, MAX_REQUEST_BYTES)
        with client_names(aliases):
            async with self.generate(http, [request], "msg_", seconds=timeout) as record:
                writer = MessageWriter(record)
                if stream:
                    return await send_named_events(http, events_of(record, writer, aliases))
                writer.push(*await gather_answers(record))
                return json_response(writer.whole())

    async def count_tokens(self, http: web.Request) -> web.Response:
        request, aliases = await self.read(http, parse_count_tokens, MAX_REQUEST_BYTES)
        with client_names(aliases):
            return json_response({"input_tokens": len(await self.inference.tokenize(request))})
