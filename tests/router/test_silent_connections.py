"""Connections that say nothing are closed, and those that wait for an answer, or are kept for the next, are not."""

import contextlib
import socket
import ssl
import sys

import grpc
import psutil
import pytest
import trustme
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.servers import PATIENCE, Processes, free_port, read_response, wait_for
from tokenyard.protocol import inference_pb2

pytestmark = pytest.mark.slow

_HASTY = (
    "from tokenyard.common.net import rpc; rpc.MAX_SILENCE_SECONDS = 2; from tokenyard.cli.main import main; main()"
)
HASTY = (sys.executable, "-P", "-c", _HASTY)
HTTP_OPENINGS = [b"", b"GET /health HTTP/1.1\r\nHost: a\r\nX-", b"GET /health HTTP/1.1\r\nHost: a\r\n\r\n"]
PREFACE, SETTINGS = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\0\0\0\4\0\0\0\0\0"
GRPC_OPENINGS = [b"", PREFACE[:8], PREFACE + SETTINGS, PREFACE + SETTINGS + b"\0\0\x40\1\4\0\0\0\1\x83"]
TLS_OPENINGS = [b"", b"\x16\x03\x01\x02\x00\x01"]


@pytest.fixture(scope="module")
def fleet(tiny):
    with Processes() as processes:
        health_port = free_port()
        worker = processes.service("worker", tiny, f"--health-port={health_port}", "--hang-timeout=3600", program=HASTY)
        front = processes.router(None, worker.address, flags=["--hang-timeout=3600"], program=HASTY)
        front.await_peers(1)
        yield front, worker, health_port


def port_of(address):
    return int(address.rpartition(":")[2])


def connect(port, opening):
    connection = socket.create_connection(("127.0.0.1", port), PATIENCE / 3)  # Less than any library's default.
    connection.sendall(opening)
    return connection


def await_closed(connections):
    for connection in connections:
        with connection, contextlib.suppress(ConnectionError):
            while connection.recv(4096):
                pass


def test_every_port_closes_silent_and_unfinished_connections(fleet):
    front, worker, health_port = fleet
    grpc_ports = (port_of(front.grpc_address), port_of(worker.address), health_port)
    connections = [connect(port, opening) for port in grpc_ports for opening in GRPC_OPENINGS]
    await_closed(connections + [connect(front.http_port, opening) for opening in HTTP_OPENINGS])


def test_headers_that_trickle_in_get_no_more_time(fleet):
    def is_closed():
        try:
            connection.sendall(b"a")
        except ConnectionError:
            return True

    with connect(fleet[0].http_port, HTTP_OPENINGS[1]) as connection:
        wait_for(is_closed, "the connection to close")


def test_quiet_answers_and_kept_channels_outlast_the_limit(fleet):
    front, worker, _ = fleet
    (rank,) = psutil.Process(worker.popen.pid).children()
    with grpc.insecure_channel(front.grpc_address, [("grpc.use_local_subchannel_pool", 1)]) as kept:
        health_pb2_grpc.HealthStub(kept).Check(health_pb2.HealthCheckRequest(), timeout=PATIENCE)
        kept.subscribe((states := []).append)
        rank.suspend()
        try:
            over_http = front.send("/v1/completions", {"prompt": [1, 2], "max_tokens": 2})
            request = inference_pb2.GenerateRequest(token_ids=[1, 2], sampling={"max_tokens": 2})
            over_grpc = front.grpc.Generate(request, timeout=PATIENCE)
            for _ in range(2):  # Each takes the limit.
                await_closed([connect(front.http_port, b"")])
        finally:
            rank.resume()
        assert read_response(over_http)[0] == 200 and list(over_grpc)
        assert states == [grpc.ChannelConnectivity.READY]


def test_unfinished_tls_handshakes_and_silence_after_one_free_their_descriptors(processes, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")
    flags = [f"--ssl-certfile={tmp_path}/own.pem"]
    front = processes.router(None, f"127.0.0.1:{free_port()}", flags=flags, program=HASTY)
    ports, router = (front.http_port, port_of(front.grpc_address)), psutil.Process(front.process.popen.pid)
    with context.wrap_socket(connect(front.http_port, b""), server_hostname="127.0.0.1") as shaken:
        await_closed([connect(port, opening) for port in ports for opening in TLS_OPENINGS])
        assert shaken.recv(1) == b""
        assert shaken.getsockname() not in [each.raddr for each in router.net_connections()]
