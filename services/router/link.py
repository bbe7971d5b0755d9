"""A long-lived stream to another service, reopened whenever it breaks."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable

import grpc

from ..common.reporter import Reporter
from ..common.rpc import CHANNEL_OPTIONS

_RETRY_SECONDS = 0.5


class LinkBroken(Exception):
    """The stream is of no more use. The message says why."""


class Link(ABC):
    kind: str

    def __init__(self, address: str, reporter: Reporter, on_change: Callable[[], None]) -> None:
        """`on_change` is called when `connected` has changed."""
        self.address, self.connected = address, False
        self._channel = grpc.aio.insecure_channel(address, CHANNEL_OPTIONS)
        self._reporter, self._on_change = reporter, on_change
        self._wake = asyncio.Event()  # There is something to send.
        self._complaint = ""

    async def run(self) -> None:
        while True:
            try:
                await self._converse()
            except* (grpc.RpcError, asyncio.InvalidStateError, LinkBroken) as errors:
                self._broke(errors.exceptions[0])
            await asyncio.sleep(_RETRY_SECONDS)

    @abstractmethod
    async def _converse(self) -> None:
        """Open the stream, call `_established`, and use it until it raises."""

    @abstractmethod
    def _abandon(self) -> None:
        """Give up whatever the broken stream was carrying."""

    def _established(self) -> None:
        if self._complaint:
            self._reporter.notice(f"The {self.kind} at {self.address} is back.")
        self.connected, self._complaint = True, ""
        self._on_change()

    def _broke(self, error: BaseException) -> None:
        was_connected, self.connected = self.connected, False
        self._abandon()
        self._on_change()
        why = error.details() if isinstance(error, grpc.aio.AioRpcError) else str(error)
        if was_connected or not self._complaint:
            self._complaint = f"Cannot use the {self.kind} at {self.address}: {why}. Trying again until it works."
            self._reporter.notice(self._complaint)
