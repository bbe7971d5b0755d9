"""A long-lived stream to another service, reopened whenever it breaks."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import grpc

from ..common.lifecycle.reporter import Reporter
from ..common.net.rpc import BEAT_SECONDS, open_channel
from ..common.net.tls import Identity
from ..protocol import report_pb2
from .answer import Answer

CONNECTION_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)

_LOST = "the connection was lost"
_RETRY_SECONDS = 0.25
_SECONDS_TO_ANSWER = 3  # Services that start together open their ports within this.


class LinkBroken(Exception):
    """The stream is of no more use. The message says why."""


@dataclass(frozen=True)
class LinkContext:
    """What all of a router's links share."""

    reporter: Reporter
    on_change: Callable[[], None]  # Called when a link's `connected` or `leaving` has changed.
    hang_timeout: float
    identity: Identity | None
    metadata: tuple[tuple[str, str], ...]


class Link(ABC):
    kind: str

    def __init__(self, address: str, name: str, context: LinkContext) -> None:
        """`address` is one of those that the host `name` stands for."""
        self.address = address
        self.connected = False
        self.leaving = False  # It takes no more work, and the stream is closed once it holds none.
        self.problem = ""  # Why it cannot be used, as last reported.
        self.absence = ""  # Once it has been connected, and is not: "drained" or "restarting".
        self.answers: dict[int, Answer] = {}
        self._context = context
        self._channel = open_channel(address, name, context.identity, context.hang_timeout)
        self._wake = asyncio.Event()  # There is something to send.
        self._silent_beats = 0  # Not a clock, so that a router that was itself held up does not blame its peers.
        self._retired = False
        self.task = asyncio.create_task(self._run())

    @property
    def open(self) -> bool:
        return self.connected and not self.leaving

    def retire(self) -> None:
        """End `task`, after the work under way has moved."""
        self._retired = True
        if self.connected:
            self._leave()
        else:
            self.task.cancel()

    def recall(self) -> None:
        """Undo `retire`, if work that could not move has kept the stream open."""
        if self._retired and self.connected:
            self._retired = self.leaving = False  # A service that is itself leaving says so in every frame.
            self._say(f"The {self.kind} at {self.address} is listed again.")
            self._context.on_change()

    def complain(self, why: str) -> None:
        if why != self.problem:
            self.problem = why
            self._say(f"Cannot use the {self.kind} at {self.address}: {why}. Trying again until it works.", "warning")

    def absolve(self) -> None:
        if self.problem:
            self.problem = ""
            self._say(f"The {self.kind} at {self.address} works now.")

    @abstractmethod
    async def _converse(self) -> None:
        """Open the stream, call `_established`, and use it until it raises."""

    @abstractmethod
    def _abandon(self, crashed: bool) -> None:
        """Give back whatever the broken stream was carrying."""

    def _beat(self) -> None:
        """Called a few times a second while connected."""
        if self.leaving and not self.answers:
            raise LinkBroken("it has left")

    async def _run(self) -> None:
        try:
            while not self._retired:
                await self._reach()
                try:
                    async with asyncio.TaskGroup() as tasks:
                        tasks.create_task(self._watch())
                        await self._converse()
                except* (grpc.RpcError, asyncio.InvalidStateError, LinkBroken) as errors:
                    self._broke(errors.exceptions[0])
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            await self._channel.close()

    async def _reach(self) -> None:
        checks = "its certificate and ours" if self._context.identity else "that it asks for no certificate"
        why = f"no gRPC service answers there; check the address, that it is running, and {checks}"
        silence = asyncio.get_running_loop().call_later(_SECONDS_TO_ANSWER, self.complain, why)
        if self.absence:  # It has answered before, so its address and the certificates are right.
            silence.cancel()
        try:
            is_back = self.absence and self._channel.get_state() is not grpc.ChannelConnectivity.READY
            await self._channel.channel_ready()
            self.absence = "restarting" if is_back else self.absence
        finally:
            silence.cancel()

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(BEAT_SECONDS)
            if self.connected:  # Until then it may be loading.
                self._silent_beats += 1
                if self._silent_beats * BEAT_SECONDS > (timeout := self._context.hang_timeout):
                    self._context.reporter.send(report_pb2.Report(hung_peer=self.address))
                    raise LinkBroken(f"it has made no progress for {timeout:g} s")
                self._beat()

    async def _read(self, call: Any) -> Any:
        if (frame := await call.read()) is grpc.aio.EOF:
            raise LinkBroken("it closed the stream")
        self._silent_beats = 0
        return frame

    def _established(self) -> None:
        self.connected, self.absence = True, ""
        self._context.on_change()

    def _leave(self) -> None:
        if not self.leaving:
            self.leaving = True
            self._say(f"The {self.kind} at {self.address} is leaving.")
            self._context.on_change()

    def _broke(self, error: BaseException) -> None:
        why, left = self._explain(error), self.leaving
        if left and self.kind == "worker" and self.answers:
            why, left = "it ended before its last answers, by a kill, a crash or its --shutdown-timeout", False
        if left:
            self.problem, self.absence = _LOST, "drained"  # Which needs no more words.
        elif not (self.absence and why == _LOST):
            self.complain(why)
            self.absence = "restarting" if self.connected else ""
        self.connected = self.leaving = False
        self._abandon(crashed=not left)
        self._context.on_change()

    def _explain(self, error: BaseException) -> str:
        if isinstance(error, LinkBroken):
            return str(error)
        if not isinstance(error, grpc.aio.AioRpcError) or error.code() is grpc.StatusCode.UNAVAILABLE:
            return _LOST
        if error.code() is grpc.StatusCode.UNIMPLEMENTED:
            return f"the service there is not a {self.kind}"
        if error.code() is grpc.StatusCode.UNAUTHENTICATED:
            return "it has an --api-key, and this router's first one is not among them"
        return f"its stream failed with {error.code().name} ({error.details()})"

    def _say(self, message: str, level: str = "info") -> None:
        self._context.reporter.notice(message, level)
