"""Streams a request's answers as OpenAI's server-sent events."""

from collections.abc import Iterable, Iterator
from typing import Any

from aiohttp import web
from msgspec.json import encode

from ....common.errors import RequestError
from ...records.answer import Answer
from ...records.delta import Delta
from ...records.request import RequestRecord
from ..reading.json_types import Json
from ..statuses import status_of
from ..translation.names import Aliases
from ..writing.lazy_json import fragments
from ..writing.responses import write_in_turns
from .errors import describe_error, with_client_names
from .responder import Responder


class EventWriter:
    def __init__(self, record: RequestRecord, responder: Responder[Any], aliases: Aliases) -> None:
        self._record, self._responder, self._aliases = record, responder, aliases
        # Most deltas only add text, and one answer's events then differ in nothing else. So the bytes before and after
        # the text are encoded once.
        self._around_text: dict[Answer, tuple[bytes, bytes]] = {}

    async def write(self, response: web.StreamResponse) -> None:
        """The status has been sent by now, so a failure becomes the stream's last event."""
        try:
            if opening := self._responder.opening():
                await write_in_turns(response, _lazy_events(opening))
            async for answer, delta in self._record.deltas():
                events = self._events_of(answer, delta)
                await (response.write(events) if isinstance(events, bytes) else write_in_turns(response, events))
            last = _event(self._responder.usage_chunk()) if self._responder.include_usage else b""
        except RequestError as error:
            last = _event(describe_error(with_client_names(error, self._aliases), status_of(error)))
        await response.write_eof(last + b"data: [DONE]\n\n")

    def _events_of(self, answer: Answer, delta: Delta) -> bytes | Iterator[bytes]:
        """Events that may be long are encoded lazily."""
        around = self._around_text.get(answer)
        if around and not (delta.finish_reason or delta.reasoning or delta.tool_calls):
            return encode(delta.text).join(around)
        may_be_long = len(answer.prompt_logprobs) + len(delta.logprobs) > 1
        parts = _lazy_events(self._responder.chunks(answer, delta))
        if not (around or self._responder.has_token_details):
            (sample,) = self._responder.chunks(answer, Delta(text="?"))
            before, _, after = _event(sample).rpartition(b'"?"')  # The text is the last string value in a chunk.
            self._around_text[answer] = before, after
        return parts if may_be_long else b"".join(parts)


def _event(body: Json) -> bytes:
    return b"data: " + encode(body) + b"\n\n"


def _lazy_events(bodies: Iterable[Json]) -> Iterator[bytes]:
    for body in bodies:
        yield b"data: "
        yield from fragments(body)
        yield b"\n\n"
