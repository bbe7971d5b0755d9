"""gRPC plumbing: options, ports, credentials, health and reflection."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ..lifecycle import shutdown
from ..settings.shared import ServiceSettings
from .api_keys import ApiKeys, peer_token
from .ports import cannot_listen, check_port, join_address
from .tls import Identity, peer_identity

Options = list[tuple[str, int]]

SERVING = health_pb2.HealthCheckResponse.SERVING
NOT_SERVING = health_pb2.HealthCheckResponse.NOT_SERVING

LIVENESS = "liveness"  # The service name for liveness probes. Every other name reports readiness.
_SECONDS_TO_DRAIN = 7
MAX_SILENCE_SECONDS = 75.0  # A connection whose peer is silent for this long is closed, to free its descriptor.

SERVER_OPTIONS: Options = [
    ("grpc.so_reuseport", 0),  # Otherwise a second server could bind a taken port, with no error.
    # By default a server hangs up on a client that pings during a long, silent call.
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
    ("grpc.keepalive_permit_without_calls", 1),
]
# Between our own services: the router has already bounded each request, and a batch holds many.
_ANY_SIZE: Options = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]
_CHANNEL_OPTIONS: Options = [
    *_ANY_SIZE,
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.enable_http_proxy", 0),  # http_proxy is for downloads, not for our own services.
    ("grpc.enable_retries", 0),
]


def handshake_seconds() -> float:
    """How long a new connection may take over TLS and the HTTP/2 preface."""
    return MAX_SILENCE_SECONDS * 0.8


def silence_limits() -> Options:
    """Options for a port that clients call. Pings close a dead peer's connection, and keep one that is only idle."""
    limit = 1000 * MAX_SILENCE_SECONDS
    return [_handshake_limit(), *_pings(every_ms=int(limit * 0.2), timeout_ms=int(limit * 0.75))]


def _internal_silence_limits(hang_timeout: float) -> Options:
    """Options for a port that routers call. A ping's timeout is longer than --hang-timeout, whatever that is.

    A router always has a stream open, so a connection with no call is closed. gRPC varies the idle time by a tenth, and
    may then wait 20 s for a reply to its GOAWAY, so the limit is well below MAX_SILENCE_SECONDS.
    """
    idle = ("grpc.max_connection_idle_ms", int(1000 * MAX_SILENCE_SECONDS * 0.6))
    return [_handshake_limit(), idle, *_keepalive(hang_timeout)]


def _handshake_limit() -> tuple[str, int]:
    return "grpc.server_handshake_timeout_ms", int(1000 * handshake_seconds())


def _keepalive(hang_timeout: float) -> Options:
    """A peer whose machine vanished never closes its stream. Pings find that out, but later than heartbeats would."""
    return _pings(every_ms=10_000, timeout_ms=int(min(1000 * (hang_timeout + 10), 1 << 30)))


def _pings(every_ms: int, timeout_ms: int) -> Options:
    return [
        ("grpc.keepalive_time_ms", every_ms),
        ("grpc.keepalive_timeout_ms", timeout_ms),
        ("grpc.http2.ping_timeout_ms", timeout_ms),
        ("grpc.http2.max_pings_without_data", 0),
    ]


def open_channel(address: str, name: str, identity: Identity | None, hang_timeout: float) -> grpc.aio.Channel:
    """Connect to one address of a service. With TLS, its certificate must be for `name`."""
    options = [*_CHANNEL_OPTIONS, *_keepalive(hang_timeout)]
    if identity is None:
        return grpc.aio.insecure_channel(address, options)
    credentials = grpc.ssl_channel_credentials(identity.authorities, identity.key, identity.chain)
    return grpc.aio.secure_channel(address, credentials, [*options, ("grpc.ssl_target_name_override", name)])


def add_reflection(server: grpc.Server | grpc.aio.Server, service: str) -> None:
    reflection.enable_server_reflection([service, health.SERVICE_NAME, reflection.SERVICE_NAME], server)


def listen(server: grpc.Server | grpc.aio.Server, host: str, port: int, flag: str, identity: Identity | None) -> int:
    """Add a port to a server, and return it."""
    check_port(host, port, flag)
    try:
        if identity is None:
            return server.add_insecure_port(join_address(host, port))
        pairs, mutual = [(identity.key, identity.chain)], identity.authorities is not None
        credentials = grpc.ssl_server_credentials(pairs, identity.authorities, mutual)
        return server.add_secure_port(join_address(host, port), credentials)
    except RuntimeError as error:
        raise cannot_listen(host, port, flag, error) from None


class _KeyCheck(grpc.ServerInterceptor):
    def __init__(self, keys: tuple[str, ...]) -> None:
        self._keys = ApiKeys([*keys, *map(peer_token, keys)])

    def intercept_service(self, continuation: Callable[[Any], Any], handler_call_details: Any) -> Any:
        call = handler_call_details
        if (refusal := self._keys.call_refusal(call.method, call.invocation_metadata)) is None:
            return continuation(call)

        def refuse(_: Any, context: grpc.ServicerContext) -> Any:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, str(refusal))

        return grpc.stream_stream_rpc_method_handler(refuse)  # A stream-stream handler can answer any kind of call.


class InternalServer:
    """The threaded server of a tokenizer or a worker. It is live, and not ready, while the service loads."""

    _THREADS = 128  # Each router's stream holds one.

    def __init__(self, service: str, settings: ServiceSettings) -> None:
        options = [*SERVER_OPTIONS, *_ANY_SIZE, *_internal_silence_limits(settings.hang_timeout)]
        checks: list[grpc.ServerInterceptor] = [_KeyCheck(settings.api_key)] if settings.api_key else []
        self.grpc = grpc.server(ThreadPoolExecutor(self._THREADS), interceptors=checks, options=options)
        self.leaving = False
        self._service, self._settings = service, settings
        self._loaded = self._hung = False
        self._streams, self._changed = 0, threading.Condition()
        self._health = health.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        add_reflection(self.grpc, service)
        self._publish()

    def start(self) -> int:
        where = self._settings
        port = listen(self.grpc, where.host, where.port, "--port", peer_identity(where))
        self.grpc.start()
        if where.health_port is not None:
            self._probed = grpc.server(ThreadPoolExecutor(4), options=[*SERVER_OPTIONS, *silence_limits()])
            health_pb2_grpc.add_HealthServicer_to_server(self._health, self._probed)
            listen(self._probed, where.host, where.health_port, "--health-port", None)
            self._probed.start()
        return port

    def set_loaded(self, tell_routers: Callable[[], None] = lambda: None, seconds: float = _SECONDS_TO_DRAIN) -> None:
        """Turn ready. From now on SIGTERM sets `leaving`, calls `tell_routers`, and gives them `seconds` to hang up."""

        def drain() -> None:
            with self._changed:
                self.leaving = True
                self._publish()
                tell_routers()
                self._changed.wait_for(lambda: not self._streams, seconds)

        shutdown.before_exit(drain)
        self._loaded = True
        self._publish()

    def set_hung(self, hung: bool) -> None:
        if hung != self._hung:
            self._hung = hung
            self._publish()

    @contextlib.contextmanager
    def router_stream(self, context: grpc.ServicerContext) -> Iterator[None]:
        with self._changed:
            if self.leaving:
                context.abort(grpc.StatusCode.UNAVAILABLE, "this service is shutting down")
            self._streams += 1
        try:
            yield
        finally:
            with self._changed:
                self._streams -= 1
                self._changed.notify_all()

    def _publish(self) -> None:
        with self._changed:
            ready = self._loaded and not self._hung and not self.leaving
            for name, is_healthy in (("", ready), (self._service, ready), (LIVENESS, not self._hung)):
                self._health.set(name, SERVING if is_healthy else NOT_SERVING)
