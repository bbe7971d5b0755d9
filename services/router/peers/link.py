"""A long-lived gRPC stream to a worker or a tokenizer, which is reopened whenever it breaks."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import grpc

from ...common.lifecycle.hang_detector import HangDetector, no_progress
from ...common.lifecycle.heartbeat import HEARTBEAT_SECONDS
from ...common.lifecycle.reporter import Reporter
from ...common.net.rpc import open_channel
from ...common.net.tls import Identity
from ...protocol import report_pb2
from ..records.answer import Answer

CONNECTION_CODES = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)

_LOST = "the connection was lost"
_RETRY_SECONDS = 0.25
_SECONDS_TO_ANSWER = 3  # Services that are started together open their ports within this time.


class LinkBroken(Exception):
    """The stream cannot be used any more. The message says why."""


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
        """`name` is the host name that resolved to `address`."""
        self.address, self.name = address, name
        self.connected = False
        self.leaving = False  # It is draining: it takes no new work, and the stream closes once it holds none.
        self.problem = ""  # Why it cannot be used, as last reported.
        self.outage = ""  # Why a peer that was connected is not now: "drained" or "restarting".
        self.answers: dict[int, Answer] = {}
        self._context = context
        self._channel = open_channel(address, name, context.identity, context.hang_timeout)
        self._wake = asyncio.Event()  # Set when there is something to send.
        # Counting ticks and not seconds keeps a router that was itself held up from blaming its peers.
        self._hangs = HangDetector()
        self._retired = False
        self.task = asyncio.create_task(self._run())

    @property
    def open(self) -> bool:
        """Whether it takes new work."""
        return self.connected and not self.leaving

    def retire(self) -> None:
        """Its address is no longer listed. Drain the stream, and then end `task`."""
        self._retired = True
        if self.connected:
            self._leave()
        else:
            self.task.cancel()

    def reinstate(self) -> None:
        """Undo `retire`, if work that could not move has kept the stream open."""
        if self._retired and self.connected:
            self._retired = self.leaving = False  # A service that is itself leaving says so in every frame.
            self._say(f"The {self.kind} at {self.address} is listed again.")
            self._context.on_change()

    def report_problem(self, why: str) -> None:
        if why != self.problem:
            self.problem = why
            self._say(f"Cannot use the {self.kind} at {self.address}: {why}. Trying again until it works.", "warning")

    def clear_problem(self) -> None:
        if self.problem:
            self.problem = ""
            self._say(f"The {self.kind} at {self.address} works now.")

    @abstractmethod
    async def _run_stream(self) -> None:
        """Open the stream, call `_established`, and use it until it raises."""

    @abstractmethod
    def _give_back_work(self, crashed: bool) -> None:
        """Give back whatever the broken stream was carrying."""

    def _on_tick(self) -> None:
        """Called a few times a second while connected."""
        if self.leaving and not self.answers:
            raise LinkBroken("it has left")

    async def _run(self) -> None:
        try:
            while not self._retired:
                await self._wait_for_peer()
                try:
                    async with asyncio.TaskGroup() as tasks:
                        tasks.create_task(self._detect_hangs())
                        await self._run_stream()
                except* (grpc.RpcError, asyncio.InvalidStateError, LinkBroken) as errors:
                    self._on_broken(errors.exceptions[0])
                await asyncio.sleep(_RETRY_SECONDS)
        finally:
            await self._channel.close()

    async def _wait_for_peer(self) -> None:
        """Wait until something answers at the address, and warn if that takes long."""
        checks = "its certificate and ours" if self._context.identity else "that it asks for no certificate"
        why = f"no gRPC service answers there; check the address, that it is running, and {checks}"
        warning = asyncio.get_running_loop().call_later(_SECONDS_TO_ANSWER, self.report_problem, why)
        if self.outage:  # It has answered before, so its address and the certificates are right.
            warning.cancel()
        try:
            was_down = self.outage and self._channel.get_state() is not grpc.ChannelConnectivity.READY
            await self._channel.channel_ready()
            if was_down:
                self.outage = "restarting"
        finally:
            warning.cancel()

    async def _detect_hangs(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            if self.connected:  # Until then it may be loading, and sends no heartbeats.
                self._hangs.tick()
                if self._hangs.check(timeout := self._context.hang_timeout):
                    self._context.reporter.send(report_pb2.Report(hung_peer=self.address))
                    raise LinkBroken(no_progress(timeout))
                self._on_tick()

    async def _read(self, call: Any) -> Any:
        if (frame := await call.read()) is grpc.aio.EOF:
            raise LinkBroken("it closed the stream")
        self._hangs.note_progress()
        return frame

    def _established(self) -> None:
        self.connected, self.outage = True, ""
        self._context.on_change()

    def _leave(self) -> None:
        if not self.leaving:
            self.leaving = True
            self._say(f"The {self.kind} at {self.address} is leaving.")
            self._context.on_change()

    def _on_broken(self, error: BaseException) -> None:
        why, drained = self._explain(error), self.leaving
        if drained and self.kind == "worker" and self.answers:
            why, drained = "it ended before its last answers, by a kill, a crash or its --shutdown-timeout", False
        if drained:
            self.problem, self.outage = _LOST, "drained"  # This is expected, so it is not reported.
        elif not (self.outage and why == _LOST):
            self.report_problem(why)
            self.outage = "restarting" if self.connected else ""
        self.connected = self.leaving = False
        self._give_back_work(crashed=not drained)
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

    def warn(self, message: str) -> None:
        self._say(message, "warning")

    def _say(self, message: str, level: str = "info") -> None:
        self._context.reporter.notice(message, level)
