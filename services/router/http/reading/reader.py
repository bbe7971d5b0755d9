"""Reads and parses a request's body without holding up the streams that share the event loop."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from aiohttp import web

from ....common.errors import RequestError
from ...records.memory import MemoryBudget, Reservation
from ...telemetry.request_telemetry import Telemetry
from .body import decode_json, read_body
from .ignored import IgnoredFields

T = TypeVar("T")

_MAX_BYTES_ON_THE_LOOP = 32 * 1024  # Longer bodies are parsed on a thread. One of many short messages is the slowest.


class BodyReader:
    def __init__(self, memory: MemoryBudget, telemetry: Telemetry, ignored: IgnoredFields) -> None:
        self._memory, self._telemetry, self.ignored = memory, telemetry, ignored
        self._thread = ThreadPoolExecutor(1)

    async def read(self, http: web.Request, parse: Callable[[Any, IgnoredFields], T], max_bytes: int) -> T:
        """`parse` gets the decoded JSON. It may run on another thread."""

        def decode_and_parse() -> T:
            return parse(decode_json(body), self.ignored)

        with self.before_admission() as reservation:
            try:
                body = await read_body(http, max_bytes, reservation)
                return await self.work_on(len(body), decode_and_parse)
            finally:
                body = b""  # An error's traceback would keep it alive until the next garbage collection.

    @contextlib.contextmanager
    def before_admission(self) -> Iterator[Reservation]:
        """For work on a request that has no record yet, to account for its memory and to count its refusal."""
        reservation = Reservation(self._memory)
        try:
            yield reservation
        except RequestError as error:
            self._telemetry.count_refusal(error)
            raise
        finally:
            reservation.release()

    async def work_on(self, json_bytes: int, work: Callable[[], T]) -> T:
        """Do work that handles this much JSON. If that is a lot, it runs on another thread."""
        if json_bytes <= _MAX_BYTES_ON_THE_LOOP:
            return work()
        return await asyncio.get_running_loop().run_in_executor(self._thread, work)
