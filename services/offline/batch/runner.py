"""Sends a batch's requests to the server, a bounded number at a time, and records their results."""

import asyncio
from collections.abc import Iterable

import msgspec
import xxhash

from ...common.errors import quoted
from ..server.connection import Connection
from . import results
from .disk_map import DiskMap
from .journal import Journal
from .progress import Progress
from .requests import BadLine, Request
from .results import OrderedWriter

_MOST_BYTES_IN_FLIGHT = 128 << 20  # Lines with images are large.
_DELIVERY_FIELDS = ("stream", "background")  # A result must be the whole answer, whatever these ask for.
_NO_SEED = (b"null", b"-1")


class Runner:
    def __init__(
        self, connection: Connection, journal: Journal, writer: OrderedWriter, progress: Progress, seed: int | None
    ) -> None:
        self._connection, self._journal, self._writer, self._progress = connection, journal, writer, progress
        self._seed = seed
        self._uses = DiskMap()  # How many lines have had each custom_id.
        self._has_warned_of_ids = False
        self._routes: list[str] = []

    async def run(self, lines: Iterable[Request | BadLine], most_in_flight: int) -> None:
        paths = (await self._connection.get("/openapi.json"))["paths"]
        self._routes = [path for path, methods in paths.items() if "post" in methods and "{" not in path]
        sizes: dict[asyncio.Task[None], int] = {}  # Of the requests in flight.
        finished, bytes_in_flight = asyncio.Queue[asyncio.Task[None]](), 0

        async def await_one() -> int:
            (task := await finished.get()).result()
            return sizes.pop(task)

        try:
            for position, line in enumerate(lines):
                if task := self._start(position, line):
                    task.add_done_callback(finished.put_nowait)
                    sizes[task] = len(line.text) if isinstance(line, Request) else 0
                    bytes_in_flight += sizes[task]
                await asyncio.sleep(0)  # Lines that need no request must not keep Ctrl-C waiting.
                while len(sizes) >= most_in_flight or bytes_in_flight > _MOST_BYTES_IN_FLIGHT:
                    bytes_in_flight -= await await_one()
            while sizes:
                await await_one()
        finally:
            for task in sizes:
                task.cancel()
            await asyncio.gather(*sizes, return_exceptions=True)
            self._uses.close()

    def _start(self, position: int, line: Request | BadLine) -> asyncio.Task[None] | None:
        """Write the line's result if it is known already, and otherwise send its request."""
        if isinstance(line, BadLine):
            self._fail(position, line, results.failed(line))
            return None
        # Azure's batch files leave out /v1.
        if not (url := next((each for each in (line.url, f"/v1{line.url}") if each in self._routes), None)):
            reason = f"url: it must be one of {', '.join(self._routes)}, not {quoted(line.url)}"
            return self._start(position, BadLine(line.line, line.custom_id, reason))
        name = self._unique_name(line)
        key = xxhash.xxh3_128_digest(name + line.text)
        if earlier := self._journal.answer(key):
            self._writer.write(position, earlier)
            self._progress.count_reused()
            return None
        return asyncio.create_task(self._send(position, line, url, self._body(line, url, name), key))

    def _unique_name(self, request: Request) -> bytes:
        """Lines that share a custom_id are told apart by their order, so that each gets an answer of its own."""
        custom_id = msgspec.json.encode(request.custom_id)
        self._uses.put(custom_id, use := (self._uses.get(custom_id) or 0) + 1)
        if use > 1 and not self._has_warned_of_ids:
            self._has_warned_of_ids = True
            advice = "Every line is still answered, so match the results to the requests by their order."
            self._progress.warn(f"Line {request.line} repeats the custom_id of an earlier line. {advice}")
        return b"%d:%s" % (use, custom_id)

    def _body(self, request: Request, url: str, name: bytes) -> bytes:
        """The router derives seeds from the order of arrival, which differs from run to run, so they are set here."""
        body: dict[str, object] = {name: value for name, value in request.body.items() if name not in _DELIVERY_FIELDS}
        if url == "/v1/responses":  # Nothing could fetch a stored one, and the router would grow with the file.
            body["store"] = False
        if self._seed is not None and ("seed" not in body or bytes(request.body["seed"]) in _NO_SEED):
            body["seed"] = xxhash.xxh3_64_intdigest(b"%d:%s" % (self._seed, name)) >> 1
        return msgspec.json.encode(body)

    async def _send(self, position: int, request: Request, url: str, body: bytes, key: bytes) -> None:
        reply = await self._connection.post(url, body)
        if reply.status != 200:  # A refusal is not kept, since the next run may have other limits.
            code, message = reply.error()
            bad = BadLine(request.line, request.custom_id, message)
            return self._fail(position, bad, results.failed(bad, code, reply))
        self._journal.add(key, result := results.answered(request, reply))
        self._writer.write(position, result)
        self._progress.count_answer()

    def _fail(self, position: int, bad: BadLine, result: bytes) -> None:
        self._writer.write(position, result)
        self._progress.count_failure(bad)
