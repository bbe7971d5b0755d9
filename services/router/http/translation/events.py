"""Streams a `SegmentWriter`'s events, as server-sent events that are named by their `type`."""

from collections.abc import AsyncIterable, AsyncIterator

from aiohttp import web
from msgspec.json import encode

from ....common.errors import RequestError
from ...records.request import RequestRecord
from ...records.unstreamed import check_held_size
from ..reading.json_types import Json
from ..writing.responses import send_events
from .names import Aliases, renamed
from .segments import SegmentWriter

_BYTES_PER_TOKEN = 512  # Room for its event too, which a response in the background keeps.
BYTES_PER_LOGPROB = 128


def encode_event(event: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), encode(event))


async def events_of(record: RequestRecord, writer: SegmentWriter, aliases: Aliases) -> AsyncIterator[list[Json]]:
    """Yield each delta's events. A failure becomes the last event, since the status has been sent by then."""
    writer.begin()
    yield writer.take_events()
    held = 0
    try:
        async for _, delta in record.deltas():
            # The writer keeps the answer, because the events that close a segment may repeat all of it.
            logprobs = len(delta.logprobs) * (1 + record.sampling.logprobs)
            added = _BYTES_PER_TOKEN * len(delta.token_ids) + BYTES_PER_LOGPROB * logprobs
            check_held_size(held := held + added, "", "ask for fewer tokens or logprobs")
            record.reservation.grow(added)
            writer.push(delta)
            yield writer.take_events()
    except RequestError as error:
        record.note_failure(error)
        writer.fail(renamed(error, aliases))
        yield writer.take_events()


async def send_named_events(http: web.Request, batches: AsyncIterable[list[Json]]) -> web.StreamResponse:
    return await send_encoded_events(http, (b"".join(map(encode_event, batch)) async for batch in batches))


async def send_encoded_events(http: web.Request, chunks: AsyncIterable[bytes]) -> web.StreamResponse:
    async def write(response: web.StreamResponse) -> None:
        async for chunk in chunks:
            if chunk:
                await response.write(chunk)
        await response.write_eof()

    return await send_events(http, write)
