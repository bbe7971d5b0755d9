"""Which endpoints get traces in the clear, and which over TLS."""

import os
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
import trustme
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc

from tests.support.otlp import Receiver
from tests.support.servers import wait_for
from tokenyard.common.lifecycle import shutdown
from tokenyard.common.net.tracing import Tracer


@pytest.fixture(autouse=True)
def own_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(shutdown, "_hooks", [])


def check_arrives(endpoint, receiver):
    Tracer("router", endpoint).request("sent", {}).end()
    shutdown.run_hooks()
    assert [span.proto.name for span in wait_for(receiver.spans, "a span")] == ["sent"]


@pytest.mark.parametrize("start", ["grpc://127.0.0.1", "127.0.0.1", "localhost", "http://127.0.0.1"])
def test_these_are_sent_in_the_clear(start):
    with Receiver() as receiver:
        check_arrives(receiver.grpc_url.replace("http://127.0.0.1", start), receiver)


@pytest.mark.parametrize("variable", ["OTEL_EXPORTER_OTLP_CERTIFICATE", "OTEL_EXPORTER_OTLP_TRACES_CERTIFICATE"])
@pytest.mark.parametrize("scheme", ["https://", "grpc://", ""])
def test_a_certificate_among_the_variables_means_tls(scheme, variable, tmp_path, monkeypatch):
    issued = (authority := trustme.CA()).issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv(variable, str(tmp_path / "ca.pem"))
    receiver, server = Receiver(), grpc.server(ThreadPoolExecutor(1))
    receiver.exports = []
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(receiver, server)
    pair = (issued.private_key_pem.bytes(), issued.cert_chain_pems[0].bytes())
    port = server.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([pair]))
    server.start()
    try:
        check_arrives(f"{scheme}127.0.0.1:{port}", receiver)
    finally:
        server.stop(0)
