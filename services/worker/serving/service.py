"""The worker's gRPC service. Its threads only pass messages to and from the main loop."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import grpc

from ...common.errors import RequestError
from ...common.lifecycle.liveness import start_liveness_check
from ...common.lifecycle.reporter import Reporter
from ...common.net.rpc import InternalServer
from ...common.net.tracing import Tracer
from ...common.requests.adapters import NOT_ALLOWED
from ...common.requests.pairing import source_of
from ...common.settings.worker import WorkerServiceSettings
from ...protocol import image_pb2, worker_pb2, worker_pb2_grpc
from ..adapters.registry import AdapterRegistry
from ..startup.build_engine import LoadedModel
from ..transfer.fetcher import Fetcher
from ..transfer.parcels import PARCEL_BYTES, BlockTransport
from ..transfer.service import LendableBlocks, TransferService
from .inbox import Inbox, StreamClosed
from .main_loop import MainLoop
from .streams import RouterStream


class WorkerService(worker_pb2_grpc.WorkerServicer):
    def __init__(self, inbox: Inbox, server: InternalServer) -> None:
        self._inbox, self._server = inbox, server
        self.adapters: AdapterRegistry | None = None  # It is set before any router is greeted.

    def Stream(
        self, batches: Iterator[worker_pb2.RequestBatch], context: grpc.ServicerContext
    ) -> Iterator[worker_pb2.StepFrame]:
        stream = RouterStream()
        with self._server.router_stream(context):
            threading.Thread(target=self._read, args=(stream, batches), daemon=True).start()
            while (item := stream.outbox.get()) is not None:
                if isinstance(item, threading.Event):
                    item.set()
                else:
                    item.leaving = self._server.leaving
                    yield item

    def PutImage(self, image: image_pb2.Image, context: grpc.ServicerContext) -> worker_pb2.PutImageResponse:
        self._inbox.put(image)
        return worker_pb2.PutImageResponse()

    def PutAdapter(
        self, entry: worker_pb2.AdapterEntry, context: grpc.ServicerContext
    ) -> worker_pb2.PutAdapterResponse:
        """It loads on this thread, beside the steps."""
        try:
            if not self.adapters:
                raise RequestError("", NOT_ALLOWED)
            entry = self.adapters.put(entry)
        except RequestError as error:
            return worker_pb2.PutAdapterResponse(refusal=error.to_proto())
        self._inbox.wake()  # To tell every router.
        return worker_pb2.PutAdapterResponse(entry=entry)

    def _read(self, stream: RouterStream, batches: Iterator[worker_pb2.RequestBatch]) -> None:
        self._inbox.post(stream, worker_pb2.RequestBatch())
        try:
            with contextlib.suppress(grpc.RpcError):  # The router has gone.
                for batch in batches:
                    self._inbox.post(stream, batch)
        finally:
            self._inbox.put(StreamClosed(stream))
            stream.outbox.put(None)


def serve_model(load: Callable[[], LoadedModel], where: WorkerServiceSettings, reporter: Reporter, model: str) -> None:
    """Open the port, call `load`, and then run the main loop on this thread for ever.

    The port opens first, so that a taken one is found before any weight is read. Routers' streams wait meanwhile.
    `model` is MODEL as it was typed, by which a router finds this worker's tokenizers.
    """
    inbox, tracer = Inbox(), Tracer("worker", where.otlp_traces_endpoint)
    server = InternalServer("tokenyard.v1.Worker", where)
    worker_pb2_grpc.add_WorkerServicer_to_server(service := WorkerService(inbox, server), server.grpc)
    transfers = TransferService(server)
    reporter.listening(server.start())
    loaded = load()
    engine, loaded.info.source = loaded.engine, source_of(model)
    service.adapters, loaded.info.role = loaded.adapters, "" if where.role == "both" else where.role
    fetcher = _open_transfers(transfers, loaded, where, inbox, reporter) if loaded.info.block_format else None
    block_bytes, delay = sum(loaded.block_bytes), loaded.stream_delay
    loop = MainLoop(engine, loaded.info, inbox, tracer, loaded.pooling, loaded.adapters, fetcher, block_bytes, delay)
    threads = [loop.heartbeat]
    if engine.encoder:
        threads.append(engine.encoder.heartbeat)
    # Routers get empty frames only while the threads make progress, so they notice a hang too.
    start_liveness_check("worker", where.hang_timeout, threads, server.set_hung, on_progress=loop.send_empty_frames)
    server.set_loaded(loop.send_empty_frames, where.shutdown_timeout)
    reporter.ready(loaded.summary)
    loop.run()


def _open_transfers(
    service: TransferService, loaded: LoadedModel, where: WorkerServiceSettings, inbox: Inbox, reporter: Reporter
) -> Fetcher:
    cache, size = loaded.engine.scheduler.cache, max(loaded.block_bytes)
    parcel_blocks = max(PARCEL_BYTES // size, cache.groups.state_blocks, 1)
    service.transport = transport = BlockTransport(loaded.copier, 0, where)
    service.lendable = lendable = LendableBlocks(
        cache, loaded.info.block_format, size, parcel_blocks, loaded.ports, inbox.wake
    )
    return Fetcher(transport, lendable, where.host, reporter)
