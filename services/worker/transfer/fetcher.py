"""Fetches a prefix from another worker into this one's prefix cache. Whatever does not arrive is computed here."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from ...common.lifecycle.reporter import Reporter
from ...common.net.ports import join_address
from ...protocol import transfer_pb2, worker_pb2
from ..cache.block_pool import Key
from ..cache.hits import full_hit, keys_of_hit, longest_hit
from .parcels import BlockTransport, Peer, describe_failure
from .service import LendableBlocks

_PARCELS_AT_ONCE = 4  # For all fetches together.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.5  # In seconds, between looks at a prompt that is being computed.
_HASHES_PER_LOOK = 1024
_SECONDS_TO_RECEIVE = 120  # The ranks keep a parcel for longer, so no step ever names one that has gone.
_SECONDS_BETWEEN_WARNINGS = 60
_LEAST_TIMED_BYTES = 8 << 20  # The time of a smaller fetch is mostly latency.
_SECONDS_TO_TRUST_A_RATE = 300  # A slow spell must not put routers off for ever.
_ANY_HOST = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class _Shortfall(Exception):
    """The lender has evicted a block since it was asked, or this worker has no room for one. Neither is a fault."""


@dataclass(eq=False)
class _Order:
    """The fetch of one parcel, which all requests that need its blocks wait for."""

    keys: list[Key]
    task: "asyncio.Task[None]" = field(init=False)
    waiters: int = 0  # With none left when its turn comes, it is dropped.
    error: Exception | None = None


class Fetcher:
    """Belongs to rank 0. The futures that it returns never fail, and may be cancelled."""

    def __init__(self, transport: BlockTransport, lendable: LendableBlocks, own_host: str, reporter: Reporter) -> None:
        self._transport, self._lendable, self._cache, self._reporter = transport, lendable, lendable.cache, reporter
        self._own_host = _ANY_HOST.get(own_host, own_host)
        self._room = asyncio.Semaphore(_PARCELS_AT_ONCE)
        self._under_way: dict[Key, _Order] = {}
        self._rate, self._timed_at, self._warned_at = 0, 0.0, -float("inf")
        self.failures = 0

    @property
    def rate(self) -> int:
        """In bytes a second for each rank, or 0 if no fetch has been timed lately."""
        return self._rate if self._rate and time.monotonic() - self._timed_at < _SECONDS_TO_TRUST_A_RATE else 0

    def fetch(self, hashes: list[bytes], lender: worker_pb2.Lender) -> "Future[None]":
        """All that the lender has of this prefix now."""
        return self._transport.run(self._attempt(self._fetch, hashes, lender))

    def follow(self, hashes: list[bytes], lender: worker_pb2.Lender) -> "Future[None]":
        """Its blocks as the lender makes them. Windows and states are left to `fetch`, since only the last count."""
        return self._transport.run(self._attempt(self._follow, hashes, lender))

    async def _attempt(
        self, work: Callable[..., Awaitable[None]], hashes: list[bytes], lender: worker_pb2.Lender
    ) -> None:
        try:
            async with self._transport.connect(Peer(lender.address, lender.name)) as stub:
                await work(stub, hashes, lender)
        except _Shortfall:
            pass
        except Exception as error:  # Whatever went wrong, the request can still be computed.
            self.failures += 1
            if (now := time.monotonic()) - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
                self._warned_at, why = now, describe_failure(error)
                message = f"Cannot fetch a prefix from the worker at {lender.address}, so it is computed here: {why}."
                self._reporter.notice(message, "warning")

    async def _fetch(self, stub: Any, hashes: list[bytes], lender: worker_pb2.Lender) -> None:
        groups, start = self._cache.groups, time.monotonic()
        if (count := await self._match(stub, hashes)) <= longest_hit(groups, hashes, self._cache.keys):
            return
        size = self._lendable.block_bytes * await self._bring(keys_of_hit(groups, hashes, count), lender)
        if size >= _LEAST_TIMED_BYTES:
            rate = size / (time.monotonic() - start)
            self._rate, self._timed_at = int((rate + (self.rate or rate)) / 2), time.monotonic()

    async def _follow(self, stub: Any, hashes: list[bytes], lender: worker_pb2.Lender) -> None:
        full_groups = range(self._cache.groups.windows.count(0))
        done, pause = full_hit(self._cache.groups, hashes, self._cache.keys), _FIRST_PAUSE
        while rest := hashes[done : done + _HASHES_PER_LOOK]:
            if count := await self._match(stub, rest, is_partial=True):
                await self._bring([(group, digest) for digest in rest[:count] for group in full_groups], lender)
                done, pause = done + count, _FIRST_PAUSE
            else:
                await asyncio.sleep(pause := min(1.2 * pause, _LONGEST_PAUSE))

    async def _match(self, stub: Any, hashes: list[bytes], is_partial: bool = False) -> int:
        request = transfer_pb2.MatchRequest(
            block_format=self._lendable.block_format, hashes=hashes, is_partial=is_partial
        )
        return min(int((await stub.Match(request, **self._transport.call_options)).blocks), len(hashes))

    async def _bring(self, keys: Sequence[Key], lender: worker_pb2.Lender) -> int:
        """Return how many blocks it asked for. Fetches share the parcels that are under way."""
        lacking = [key for key in keys if key not in self._cache.keys]
        own, batch = [key for key in lacking if key not in self._under_way], list[_Order]()
        for parcel in self._in_parcels(own):
            batch.append(order := _Order(parcel))
            order.task = asyncio.create_task(self._carry_out(order, batch, lender))
            self._under_way |= dict.fromkeys(parcel, order)
        orders = dict.fromkeys(self._under_way[key] for key in lacking)
        try:
            for order in orders:
                order.waiters += 1
            if orders:
                await asyncio.wait([order.task for order in orders])
        finally:
            for order in orders:
                order.waiters -= 1
        if error := _first_error(orders):
            raise error
        return self._count_blocks(own)

    def _in_parcels(self, keys: Sequence[Key]) -> Iterator[list[Key]]:
        parcel, size = list[Key](), 0
        for key in keys:
            if size + (blocks := self._count_blocks([key])) > self._lendable.parcel_blocks:
                yield parcel
                parcel, size = [], 0
            parcel.append(key)
            size += blocks
        if parcel:
            yield parcel

    async def _carry_out(self, order: _Order, batch: list[_Order], lender: worker_pb2.Lender) -> None:
        try:
            async with self._room:
                order.error = _first_error(batch)  # Nothing after a gap is of use.
                if order.waiters and not order.error:
                    async with self._transport.connect(Peer(lender.address, lender.name)) as stub:
                        await self._borrow(stub, order.keys, lender)
        except Exception as error:
            order.error = error
        finally:
            for key in order.keys:
                del self._under_way[key]

    async def _borrow(self, stub: Any, keys: list[Key], lender: worker_pb2.Lender) -> None:
        ticket, (groups, hashes) = secrets.token_bytes(16), zip(*keys, strict=True)
        request = transfer_pb2.LendRequest(
            block_format=self._lendable.block_format, ticket=ticket, groups=groups, hashes=hashes
        )
        loan = await stub.Lend(request, **self._transport.call_options)
        if not (lent := keys[: loan.entries]):
            raise _Shortfall
        blocks, host = self._count_blocks(lent), lender.address.rpartition(":")[0].strip("[]")
        async with asyncio.TaskGroup() as pulls:
            pulls.create_task(self._transport.pull(Peer(lender.address, lender.name), ticket, blocks))
            for own, theirs in zip(self._lendable.ranks, loan.ranks, strict=True):
                address = join_address(theirs.host or host, theirs.port)
                order = transfer_pb2.PullRequest(ticket=ticket, blocks=blocks, address=address, name=lender.name)
                pulls.create_task(self._have_pulled(own, order, lender.borrower_name))
        received = self._cache.exchange.receive(ticket, lent)
        self._lendable.wake()
        if await asyncio.wait_for(asyncio.wrap_future(received), _SECONDS_TO_RECEIVE) < len(keys):
            raise _Shortfall

    async def _have_pulled(self, rank: transfer_pb2.RankPort, order: transfer_pb2.PullRequest, name: str) -> None:
        async with self._transport.connect(Peer(join_address(rank.host or self._own_host, rank.port), name)) as stub:
            await stub.Pull(order, **self._transport.call_options)

    def _count_blocks(self, keys: Sequence[Key]) -> int:
        return sum(self._cache.groups.blocks_of(group) for group, _ in keys)


def _first_error(orders: Iterable[_Order]) -> Exception | None:
    return next((order.error for order in orders if order.error), None)
