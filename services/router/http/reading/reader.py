"""Reads and parses a request's body without holding up the streams that share the event loop."""

import asyncio
from collections.abc import Callable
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
        self._memory, self._telemetry, self._ignored = memory, telemetry, ignored
        self._thread = ThreadPoolExecutor(1)

    async def read(self, http: web.Request, parse: Callable[[Any, IgnoredFields], T], max_bytes: int) -> T:
        """`parse` gets the decoded JSON. It may run on another thread."""

        def decode_and_parse() -> T:
            return parse(decode_json(body), self._ignored)

        reservation = Reservation(self._memory)
        try:
            body = await read_body(http, max_bytes, reservation)
            if len(body) <= _MAX_BYTES_ON_THE_LOOP:
                return decode_and_parse()
            return await asyncio.get_running_loop().run_in_executor(self._thread, decode_and_parse)
        except RequestError as error:
            self._telemetry.count_refusal(error)
            raise
        finally:
            body = b""  # An error's traceback would keep it alive until the next garbage collection.
            reservation.release()
