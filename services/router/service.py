"""The router's process: two front doors on one event loop."""

import asyncio

import grpc
import uvloop
from aiohttp import web
from grpc_health.v1 import health, health_pb2_grpc

from ..common import rpc
from ..common.errors import Diagnosis
from ..common.ports import cannot_listen, choose_grpc_port
from ..common.reporter import Reporter
from ..common.request_limits import MAX_REQUEST_BYTES
from ..common.settings import PeerSettings, RouterSettings
from ..protocol import inference_pb2_grpc
from .dispatcher import Dispatcher
from .grpc_door import InferenceService
from .http.app import make_runner
from .inference import Inference

_SERVICE = "tokenyard.v1.Inference"
_BACKLOG = 4096


def run_router(settings: RouterSettings, peers: PeerSettings, reporter: Reporter) -> None:
    settings.check_tokenizer_flag("--tokenizer-address", bool(peers.tokenizer_address))
    if not peers.worker_address or not (peers.tokenizer_address or settings.skip_tokenizer_init):
        flag = "--tokenizer-address" if peers.worker_address else "--worker-address"
        raise Diagnosis(
            f"{flag} is missing",
            where="reading the command line",
            because="a router needs a worker, and a tokenizer unless it has --skip-tokenizer-init",
            fix=f"give {flag} HOST:PORT, or use `tokenyard serve`, which starts all three",
        )
    uvloop.run(_serve(settings, peers, reporter))


async def _serve(settings: RouterSettings, peers: PeerSettings, reporter: Reporter) -> None:
    grpc_port = choose_grpc_port(settings.host, settings.port, settings.grpc_port)
    dispatcher = Dispatcher(peers, settings.max_queued_requests, reporter)
    inference = Inference(dispatcher)

    server = grpc.aio.server(options=[*rpc.SERVER_OPTIONS, ("grpc.max_receive_message_length", MAX_REQUEST_BYTES)])
    status = health.aio.HealthServicer()
    health_pb2_grpc.add_HealthServicer_to_server(status, server)
    inference_pb2_grpc.add_InferenceServicer_to_server(InferenceService(inference), server)
    grpc_port = rpc.listen(server, _SERVICE, settings.host, grpc_port, "--grpc-port")

    runner = make_runner(inference)
    await runner.setup()
    try:
        await web.TCPSite(runner, settings.host, settings.port, backlog=_BACKLOG).start()
    except OSError as error:
        raise cannot_listen(settings.host, settings.port, "--port", error) from None

    async def publish_health() -> None:
        for name in ("", _SERVICE):
            await status.set(name, rpc.SERVING if dispatcher.ready else rpc.NOT_SERVING)

    async def follow_peers() -> None:
        announced = False
        while await dispatcher.changed.wait():
            dispatcher.changed.clear()
            await publish_health()
            if dispatcher.ready and not announced:
                announced, info = True, inference.model_info()
                ids_below = 0 if dispatcher.has_tokenizer else info.vocab_size
                reporter.ready(f"{info.architecture} on {info.backend}", info.names[0], ids_below)

    await publish_health()
    await server.start()
    reporter.listening(grpc_port, runner.addresses[0][1])
    await asyncio.gather(dispatcher.run(), follow_peers())
