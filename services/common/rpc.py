"""gRPC plumbing: options, ports, health and reflection."""

from concurrent.futures import ThreadPoolExecutor

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from .ports import cannot_listen, check_port, join_address

Options = list[tuple[str, int]]

SERVING = health_pb2.HealthCheckResponse.SERVING
NOT_SERVING = health_pb2.HealthCheckResponse.NOT_SERVING

SERVER_OPTIONS: Options = [
    ("grpc.so_reuseport", 0),  # Or a second server would share a taken port in silence.
    # By default a server hangs up on a client that pings during a long, silent call.
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
]
# Between our own services: the router has already bounded each request, and a batch holds many.
_ANY_SIZE: Options = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]
# A peer whose machine vanished never closes its stream. Pings find that out.
_KEEPALIVE: Options = [
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
]
CHANNEL_OPTIONS: Options = [
    *_ANY_SIZE,
    *_KEEPALIVE,
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_http_proxy", 0),  # http_proxy is for downloads, not for our own services.
    ("grpc.enable_retries", 0),
]


def listen(server: grpc.Server | grpc.aio.Server, service: str, host: str, port: int, flag: str) -> int:
    """Add reflection and a port to a server. Return the port."""
    reflection.enable_server_reflection([service, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
    check_port(host, port, flag)
    try:
        return server.add_insecure_port(join_address(host, port))
    except RuntimeError as error:
        raise cannot_listen(host, port, flag, error) from None


class InternalServer:
    """The threaded server of a tokenizer or a worker. It answers health checks while the service loads."""

    _THREADS = 128  # Each router's stream holds one.

    def __init__(self, service: str) -> None:
        options = [*SERVER_OPTIONS, *_ANY_SIZE, *_KEEPALIVE]
        self.grpc = grpc.server(ThreadPoolExecutor(self._THREADS), options=options)
        self._service = service
        self._health = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        self.set_serving(False)

    def start(self, host: str, port: int) -> int:
        port = listen(self.grpc, self._service, host, port, "--port")
        self.grpc.start()
        return port

    def set_serving(self, serving: bool) -> None:
        for name in ("", self._service):
            self._health.set(name, SERVING if serving else NOT_SERVING)
