"""The gRPC service by which a worker lends its blocks. Every rank has one, and only rank 0 knows what is cached."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import NamedTuple

import grpc

from ...common.errors import Diagnosis
from ...common.lifecycle.reporter import Reporter
from ...common.net.rpc import InternalServer
from ...common.settings.shared import ServiceSettings
from ...protocol import transfer_pb2, transfer_pb2_grpc
from ..cache.hits import full_hit, longest_hit
from ..cache.manager import CacheManager
from .parcels import BlockTransport, Peer, describe_failure

SERVICE = "tokenyard.v1.BlockTransfer"


class LendableBlocks(NamedTuple):
    """What rank 0 knows of the worker's blocks."""

    cache: CacheManager
    block_format: str
    block_bytes: int  # On the largest rank.
    parcel_blocks: int  # The most in a parcel.
    ranks: Sequence[transfer_pb2.RankPort]  # Those after the first.
    wake: Callable[[], None]  # Makes an idle step loop take a turn.


class TransferService(transfer_pb2_grpc.BlockTransferServicer):
    """It refuses every call until the model is loaded, and `transport` is set."""

    def __init__(self, server: InternalServer) -> None:
        self.transport: BlockTransport | None = None
        self.lendable: LendableBlocks | None = None
        self._server = server
        transfer_pb2_grpc.add_BlockTransferServicer_to_server(self, server.grpc)

    def Match(self, request: transfer_pb2.MatchRequest, context: grpc.ServicerContext) -> transfer_pb2.MatchResponse:
        """It reads the cache beside the step loop, so blocks may have been evicted by the time of `Lend`."""
        cache = self._lendable_for(request.block_format, context).cache
        hit = full_hit if request.is_partial else longest_hit
        return transfer_pb2.MatchResponse(blocks=hit(cache.groups, list(request.hashes), cache.keys))

    def Lend(self, request: transfer_pb2.LendRequest, context: grpc.ServicerContext) -> transfer_pb2.LendResponse:
        lendable = self._lendable_for(request.block_format, context)
        if sum(map(lendable.cache.groups.blocks_of, request.groups)) > lendable.parcel_blocks:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"a parcel has at most {lendable.parcel_blocks} blocks")
        lent = lendable.cache.exchange.lend(request.ticket, list(zip(request.groups, request.hashes, strict=False)))
        context.add_callback(lent.cancel)  # type: ignore[arg-type]
        lendable.wake()
        try:
            return transfer_pb2.LendResponse(entries=lent.result(), ranks=lendable.ranks)
        except CancelledError:  # The borrower has gone.
            return transfer_pb2.LendResponse()

    def Read(
        self, request: transfer_pb2.ReadRequest, context: grpc.ServicerContext
    ) -> Iterator[transfer_pb2.ReadResponse]:
        try:
            yield from self._transport(context).send(request.ticket)
        except KeyError:
            context.abort(grpc.StatusCode.NOT_FOUND, "there is no such parcel")

    def Pull(self, request: transfer_pb2.PullRequest, context: grpc.ServicerContext) -> transfer_pb2.PullResponse:
        transport = self._transport(context)
        pull = transport.pull(Peer(request.address, request.name), request.ticket, request.blocks)
        if error := transport.run(pull).exception():
            context.abort(grpc.StatusCode.ABORTED, f"reading from {request.address}: {describe_failure(error)}")
        return transfer_pb2.PullResponse()

    def _transport(self, context: grpc.ServicerContext) -> BlockTransport:
        if not self.transport:
            context.abort(grpc.StatusCode.UNAVAILABLE, "the model is not loaded yet")
        return self.transport

    def _lendable_for(self, block_format: str, context: grpc.ServicerContext) -> LendableBlocks:
        if not (self.lendable and block_format and block_format == self.lendable.block_format):
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this worker's blocks have another format")
        return self.lendable


def open_followers_port(where: ServiceSettings, reporter: Reporter) -> tuple[TransferService, int]:
    """For a rank after the first. The port is 0 if it cannot be opened: the worker then does without transfers."""
    server = InternalServer(SERVICE, dataclasses.replace(where, port=0, health_port=None))
    service = TransferService(server)
    try:
        return service, server.start()
    except Diagnosis as fault:
        reporter.notice(f"Blocks will not move to or from other workers: {fault.message.because}.", "warning")
        return service, 0
