"""Requests to a private server. They go over HTTP, where a whole answer is one message, however many tokens it has."""

import asyncio
from typing import Any, NamedTuple, Self

import aiohttp
import msgspec

from .private_server import PrivateServer

_SECONDS_BETWEEN_TRIES = 0.5
_MOST_LOST_CONNECTIONS = 5  # A request that crashes the router must not be sent for ever.


class Reply(NamedTuple):
    status: int
    body: bytes
    request_id: str = ""

    def error(self) -> tuple[str, str]:
        """The type and the message of a refusal. Every dialect has them under these names."""
        error = msgspec.json.decode(self.body)["error"]
        return error["type"], error["message"]


class Connection:
    """A request that a restart or a full router turns away is sent again, for as long as the server runs."""

    def __init__(self, server: PrivateServer) -> None:
        self._server = server
        self._sent = 0  # Requests that the router has now.
        self._session = aiohttp.ClientSession(
            server.url,
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Authorization": f"Bearer {server.key}", "Content-Type": "application/json"},
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
        )

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._session.close()

    async def get(self, path: str) -> Any:
        return msgspec.json.decode((await self._request("GET", path, None)).body)

    async def post(self, path: str, body: bytes) -> Reply:
        return await self._request("POST", path, body)

    async def _request(self, method: str, path: str, body: bytes | None) -> Reply:
        lost_connections = 0
        while True:
            self._server.check_running()
            try:
                reply = await self._try(method, path, body)
            except aiohttp.ClientConnectorError:
                pass  # The router is being restarted.
            except aiohttp.ClientError:
                if (lost_connections := lost_connections + 1) == _MOST_LOST_CONNECTIONS:
                    message = f"the router dropped this request {lost_connections} times"
                    return Reply(500, msgspec.json.encode({"error": {"type": "server_error", "message": message}}))
            else:
                may_find_room = reply.status == 429 and self._sent > 0
                if reply.status != 503 and not may_find_room:
                    return reply
            await asyncio.sleep(_SECONDS_BETWEEN_TRIES)

    async def _try(self, method: str, path: str, body: bytes | None) -> Reply:
        self._sent += 1
        try:
            async with self._session.request(method, path, data=body) as response:
                return Reply(response.status, await response.read(), response.headers.get("X-Request-Id", ""))
        finally:
            self._sent -= 1
