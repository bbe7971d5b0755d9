"""A response that goes on without its client, which polls it, follows its events or cancels it."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from ...records.request import RequestRecord
from ..reading.json_types import Json
from ..translation.events import encode_event, events_of
from ..translation.names import Aliases
from .requests import ParsedRequest
from .response import ResponseWriter


class BackgroundResponse:
    def __init__(
        self,
        admission: contextlib.AsyncExitStack,
        record: RequestRecord,
        writer: ResponseWriter,
        parsed: ParsedRequest,
        on_end: Callable[[list[bytes]], None],
    ) -> None:
        """It takes over `admission`, which holds `record` open. `on_end` gets the events that were kept."""
        self.writer, self.keeps_events = writer, parsed.stream
        self._events: list[bytes] = []  # Each is at the place of its sequence number.
        self._changed = asyncio.Event()
        self._task = asyncio.create_task(self._run(admission, record, parsed.aliases, on_end))

    async def cancel(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def follow(self, start: int) -> AsyncIterator[bytes]:
        """Yield its events from this sequence number on, until it ends."""
        while start < len(self._events) or not self._task.done():
            if start < len(self._events):
                yield self._events[start]
                start += 1
            else:
                await self._changed.wait()

    async def _run(
        self,
        admission: contextlib.AsyncExitStack,
        record: RequestRecord,
        aliases: Aliases,
        on_end: Callable[[list[bytes]], None],
    ) -> None:
        try:
            async with admission:
                async for batch in events_of(record, self.writer, aliases):
                    self._keep(batch)
        except asyncio.CancelledError:
            self.writer.cancel()
            self._keep(self.writer.take_events())
        finally:
            on_end(self._events)
            self._notify()

    def _keep(self, batch: list[Json]) -> None:
        if self.keeps_events:
            self._events += map(encode_event, batch)
            self._notify()

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()
