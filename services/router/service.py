"""The router's process: the HTTP API and the gRPC API on one event loop.

A request goes down through the folders in this order, which is also the direction of their imports:

    http/, grpc/   translate it into a GenerateRequest
    requests/      admit it, validate it, and have its prompt tokenized
    scheduling/    queue its answers, and choose a worker for each
    peers/         send them, and pass each step's tokens from the worker to a tokenizer
    records/       hold its state, and the deltas that the API reads and sends to the client
    telemetry/     count, trace and log it
"""

import asyncio
import concurrent.futures

import uvloop
from grpc_health.v1 import health

from ..common.errors import Diagnosis
from ..common.lifecycle import shutdown
from ..common.lifecycle.liveness import check_event_loop
from ..common.lifecycle.reporter import Reporter
from ..common.net import rpc
from ..common.net.ports import allow_many_connections, cannot_listen, choose_grpc_port
from ..common.net.tls import api_identity
from ..common.net.tracing import Tracer
from ..common.settings.router import PeerSettings, RouterSettings
from .grpc.server import make_server
from .grpc.service import SERVICE
from .http.connections import HttpPort
from .http.server import SECONDS_FOR_LAST_WRITES, make_runner
from .http.unsent import await_sent
from .requests.inference import Inference
from .scheduling.fleet import Fleet
from .telemetry.metrics import make_registry
from .telemetry.request_telemetry import Telemetry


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
    allow_many_connections()
    uvloop.run(_serve(settings, peers, reporter))


async def _serve(settings: RouterSettings, peers: PeerSettings, reporter: Reporter) -> None:
    grpc_port = choose_grpc_port(settings.host, settings.port, settings.grpc_port)
    identity, fleet = api_identity(settings), Fleet(settings, peers, reporter)
    tracer = Tracer("router", settings.otlp_traces_endpoint)
    telemetry = Telemetry(tracer, reporter if settings.enable_log_requests else None)
    inference = Inference(fleet, telemetry, settings)

    status = health.aio.HealthServicer()
    server = make_server(inference, status, settings)
    grpc_port = rpc.listen(server, settings.host, grpc_port, "--grpc-port", identity)

    runner = make_runner(inference, make_registry(fleet.models.values(), telemetry), settings, reporter)
    http = HttpPort(runner)
    try:
        http_port = await http.listen(settings.host, settings.port, identity.context if identity else None)
    except OSError as error:
        raise cannot_listen(settings.host, settings.port, "--port", error) from None

    async def publish_health() -> None:
        for name in ("", SERVICE.full_name):
            await status.set(name, rpc.SERVING if inference.ready else rpc.NOT_SERVING)

    async def follow_peers() -> None:
        announced = False
        while await fleet.changed.wait():
            fleet.changed.clear()
            await publish_health()
            if inference.ready and not announced:
                announced = True
                _announce_ready(inference, fleet, settings, reporter)

    async def drain() -> None:
        deadline = loop.time() + settings.shutdown_timeout
        await inference.close(settings.shutdown_timeout)
        await await_sent(runner, deadline - loop.time())
        http.stop_listening()
        await asyncio.gather(runner.cleanup(), server.stop(SECONDS_FOR_LAST_WRITES))

    await status.set(rpc.LIVENESS, rpc.SERVING)
    await publish_health()
    await server.start()
    loop, longest = asyncio.get_running_loop(), settings.shutdown_timeout + 3 * SECONDS_FOR_LAST_WRITES
    shutdown.before_exit(lambda: concurrent.futures.wait([asyncio.run_coroutine_threadsafe(drain(), loop)], longest))
    reporter.listening(grpc_port, http_port)
    liveness = check_event_loop("router", settings.hang_timeout)
    await asyncio.gather(fleet.run(), follow_peers(), http.close_idle_connections(), liveness)


def _announce_ready(inference: Inference, fleet: Fleet, settings: RouterSettings, reporter: Reporter) -> None:
    """The report says which kinds of prompt the first model takes, so that an example request can be printed."""
    info = inference.models()[0]
    ids_below = info.vocab_size if settings.skip_tokenizer_init else 0
    pool = fleet.find(info.names[0]).tokenizers
    refuses_chats = bool(pool and pool.info and pool.info.refuses_chats)
    summary = f"{info.architecture} on {info.backend}"
    reporter.ready(summary, model=info.names[0], ids_below=ids_below, refuses_chats=refuses_chats, tasks=info.tasks)
