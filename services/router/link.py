"""A long-lived stream to another service, reopened whenever it breaks."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable

import grpc

from ..common.reporter import Reporter
from ..common.rpc import CHANNEL_OPTIONS

_RETRY_SECONDS = 0.5
_SECONDS_TO_ANSWER = 3  # Services that start together open their ports within this.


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
            await self._reach()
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

    async def _reach(self) -> None:
        silence = asyncio.get_running_loop().call_later(
            _SECONDS_TO_ANSWER,
            self._complain,
            "no gRPC service answers there; check the address, and that it is running",
        )
        try:
            await self._channel.channel_ready()
        finally:
            silence.cancel()

    def _established(self) -> None:
        if self._complaint:
            self._reporter.notice(f"The {self.kind} at {self.address} works now.")
        self.connected, self._complaint = True, ""
        self._on_change()

    def _broke(self, error: BaseException) -> None:
        self.connected = False
        self._abandon()
        self._on_change()
        self._complain(self._explain(error))

    def _explain(self, error: BaseException) -> str:
        if isinstance(error, LinkBroken):
            return str(error)
        if not isinstance(error, grpc.aio.AioRpcError) or error.code() is grpc.StatusCode.UNAVAILABLE:
            return "the connection was lost"
        if error.code() is grpc.StatusCode.UNIMPLEMENTED:
            return f"the service there is not a {self.kind}"
        return f"its stream failed with {error.code().name} ({error.details()})"

    def _complain(self, why: str) -> None:
        if why != self._complaint:
            self._complaint = why
            self._reporter.notice(f"Cannot use the {self.kind} at {self.address}: {why}. Trying again until it works.")
