"""One rank's end of a transfer: it streams its own parcels, and reads other workers'.

A parcel is a batch of KV cache blocks that one step copies. A random ticket names it on both workers.
"""

import asyncio
import contextlib
import functools
import threading
from collections.abc import AsyncIterator, Coroutine, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import grpc
import numpy as np
import xxhash

from ...common.net.api_keys import peer_metadata
from ...common.net.rpc import open_channel
from ...common.net.tls import peer_identity
from ...common.settings.shared import SharedSettings
from ...protocol import transfer_pb2, transfer_pb2_grpc
from ..backends.block_copies import RunnerWithCopies

T = TypeVar("T")

PARCEL_BYTES = 32 << 20  # On the largest rank, unless one snapshot is larger.
_SECONDS_TO_KEEP_A_CHANNEL = 30


class TransferError(Exception):
    """What came is not what was asked for."""


class Peer(NamedTuple):
    address: str
    name: str  # What its certificate must be for.


class BlockTransport:
    """Its coroutines run on an event loop of their own, which starts with the first of them."""

    def __init__(self, runner: RunnerWithCopies, rank: int, settings: SharedSettings) -> None:
        self._runner, self._rank, self._settings = runner, rank, settings
        self._identity, self._lock = peer_identity(settings), threading.Lock()
        self.call_options: dict[str, Any] = {
            "metadata": peer_metadata(settings.api_key),
            "timeout": settings.hang_timeout,
        }

    def run(self, work: Coroutine[Any, Any, T]) -> "Future[T]":
        with self._lock:
            return asyncio.run_coroutine_threadsafe(work, self._loop)

    @contextlib.asynccontextmanager
    async def connect(self, peer: Peer) -> AsyncIterator[Any]:
        """gRPC shares one connection among channels to the same peer, so a later call finds this one still open."""
        channel = open_channel(*peer, self._identity, self._settings.hang_timeout)
        try:
            yield transfer_pb2_grpc.BlockTransferStub(channel)
        finally:
            self._loop.call_later(_SECONDS_TO_KEEP_A_CHANNEL, lambda: self.run(channel.close()))

    def send(self, ticket: bytes) -> Iterator[transfer_pb2.ReadResponse]:
        """Raises KeyError if no step makes that parcel in time."""
        for index, row in enumerate(self._runner.outgoing.take(ticket, self._settings.hang_timeout)):
            yield transfer_pb2.ReadResponse(data=row.tobytes(), checksum=self._checksum(row.data, ticket, index))

    async def pull(self, peer: Peer, ticket: bytes, blocks: int) -> None:
        """Keep it for a step only if every block has come, and is intact."""
        rows, count = self._runner.mover.new_rows(blocks), 0
        async with self.connect(peer) as stub:
            async for block in stub.Read(transfer_pb2.ReadRequest(ticket=ticket), **self.call_options):
                data = block.data
                if (
                    count == blocks
                    or len(data) != rows.shape[1]
                    or block.checksum != self._checksum(data, ticket, count)
                ):
                    raise TransferError(f"block {count} of a parcel failed its check")
                rows[count], count = np.frombuffer(data, np.uint8), count + 1
        if count < blocks:
            raise TransferError(f"a parcel had {count} of its {blocks} blocks")
        self._runner.incoming.put(ticket, rows)

    @functools.cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, name="transfers", daemon=True).start()
        return loop

    def _checksum(self, data: bytes | memoryview, ticket: bytes, index: int) -> int:
        return xxhash.xxh3_64_intdigest(data, xxhash.xxh3_64_intdigest(b"%d %d " % (self._rank, index) + ticket))


def describe_failure(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        return describe_failure(error.exceptions[0])
    if isinstance(error, grpc.aio.AioRpcError):
        return f"{error.code().name} ({error.details()})"
    return str(error) or type(error).__name__
