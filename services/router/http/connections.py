"""The listening socket. It closes idle connections, so that they cannot use up the file descriptors.

aiohttp's own `keepalive_timeout` does not cover a connection's first request in every version that we accept, and over
TLS it then waits for a reply that a silent client never sends.
"""

import asyncio
import ssl

from aiohttp import web
from aiohttp.typedefs import Handler

from ...common.net import rpc
from .unsent import has_unsent

_BACKLOG = 4096
_SWEEPS_PER_LIMIT = 75


class HttpPort:
    """A connection is idle from its opening, or its last response, until a request's headers are whole."""

    def __init__(self, runner: web.AppRunner) -> None:
        """`runner` must not be set up yet."""
        self._runner = runner
        self._answering: dict[asyncio.Task[object], web.RequestHandler] = {}
        self._idle_since: dict[web.RequestHandler, float] = {}
        runner.app.middlewares.insert(0, self._note_request)

    async def listen(self, host: str, port: int, tls: ssl.SSLContext | None) -> int:
        """Return the port that was bound."""
        await self._runner.setup()
        assert self._runner.server
        self._listener = await asyncio.get_running_loop().create_server(
            self._runner.server,
            host,
            port,
            backlog=_BACKLOG,
            ssl=tls,
            ssl_handshake_timeout=rpc.handshake_seconds() if tls else None,
        )
        return int(self._listener.sockets[0].getsockname()[1])

    def stop_listening(self) -> None:
        self._listener.close()

    async def close_idle_connections(self) -> None:
        """It runs until it is cancelled."""
        assert self._runner.server
        interval = rpc.MAX_SILENCE_SECONDS / _SWEEPS_PER_LIMIT
        max_idle = rpc.MAX_SILENCE_SECONDS - 3 * interval  # It takes a sweep to see one, and another to close it.
        while True:
            await asyncio.sleep(interval)
            now = asyncio.get_running_loop().time()
            idle = set(self._runner.server.connections).difference(self._answering.values())
            self._idle_since = {each: self._idle_since.get(each, now) for each in idle}
            for connection, since in self._idle_since.items():
                if now - since >= max_idle and connection.transport and not has_unsent(connection.transport):
                    connection.transport.abort()

    @web.middleware
    async def _note_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        connection, task = request.protocol, asyncio.current_task()
        assert task
        self._answering[task] = connection
        self._idle_since.pop(connection, None)
        task.add_done_callback(self._answering.pop)  # The task outlives the handler, to write the response.
        return await handler(request)
