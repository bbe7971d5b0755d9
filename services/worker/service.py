"""The worker's gRPC service. Its threads only pass messages to and from the step loop."""

import contextlib
import threading
from collections.abc import Callable, Iterator

import grpc

from ..common.reporter import Reporter
from ..common.rpc import InternalServer
from ..common.settings import ServiceSettings
from ..protocol import worker_pb2, worker_pb2_grpc
from .assembly import LoadedModel
from .streams import RouterStream, StreamHub


class WorkerService(worker_pb2_grpc.WorkerServicer):
    def __init__(self, hub: StreamHub) -> None:
        self._hub = hub

    def Stream(
        self, batches: Iterator[worker_pb2.RequestBatch], context: grpc.ServicerContext
    ) -> Iterator[worker_pb2.StepFrame]:
        stream = RouterStream()
        threading.Thread(target=self._read, args=(stream, batches), daemon=True).start()
        while (frame := stream.outbox.get()) is not None:
            yield frame

    def _read(self, stream: RouterStream, batches: Iterator[worker_pb2.RequestBatch]) -> None:
        self._hub.post(stream, worker_pb2.RequestBatch())
        try:
            with contextlib.suppress(grpc.RpcError):  # The router has gone.
                for batch in batches:
                    self._hub.post(stream, batch)
        finally:
            self._hub.post(stream, None)


def serve_model(load: Callable[[], LoadedModel], where: ServiceSettings, reporter: Reporter) -> None:
    """The port opens first, so a taken one is found before any weight is read. Streams wait until the model is in."""
    hub, server = StreamHub(), InternalServer("tokenyard.v1.Worker")
    worker_pb2_grpc.add_WorkerServicer_to_server(WorkerService(hub), server.grpc)
    reporter.listening(server.start(where.host, where.port))
    loaded = load()
    server.set_serving(True)
    reporter.ready(loaded.summary)
    while True:
        hub.turn(loaded.engine, loaded.info)
