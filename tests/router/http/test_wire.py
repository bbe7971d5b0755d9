"""Clients that get HTTP itself wrong. They are told, and the server prints nothing."""

import contextlib
import gzip
import json
import resource
import socket
import zlib
from unittest import mock

import grpc
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.servers import PATIENCE
from tokenyard.protocol import inference_pb2, inference_pb2_grpc
from tokenyard.router.http.reading import body as body_module

BODY = b'{"prompt": "hi", "max_tokens": 1}'
POST = b"POST /v1/completions HTTP/1.1\r\nHost: a\r\n"


@pytest.fixture
def server(tiny_server):
    before = tiny_server.process.output
    yield tiny_server
    assert tiny_server.call("/v1/completions", BODY)[0] == 200
    assert tiny_server.process.output == before


@pytest.mark.parametrize(
    "sent",
    [
        b"GET /a b c\r\n\r\n",
        b"GET /health HTTP/9.9.9\r\n\r\n",
        b"GET http://[ HTTP/1.1\r\nHost: a\r\n\r\n",
        b"\x16\x03\x01\x02\x00\x01\x00\r\n\r\n",
        POST + b"Long: " + b"a" * 10_000 + b"\r\n\r\n",
        POST + b"Content-Length: x\r\n\r\n",
        POST + b"Transfer-Encoding: chunked\r\n\r\nzz\r\n",
    ],
    ids=lambda sent: ascii(sent[-30:]),
)
def test_what_is_not_http_gets_a_400(server, sent):
    with socket.create_connection(("127.0.0.1", server.http_port), PATIENCE) as connection:
        connection.sendall(sent)
        assert b" 400 " in connection.recv(100)


def test_grpc_spoken_to_the_http_port_fails_quietly(server):
    with grpc.insecure_channel(f"127.0.0.1:{server.http_port}") as channel, pytest.raises(grpc.RpcError):
        inference_pb2_grpc.InferenceStub(channel).GetModelInfo(inference_pb2.GetModelInfoRequest())


@pytest.mark.parametrize(
    ("encoding", "body", "status", "field"),
    [
        ("gzip", gzip.compress(BODY, mtime=0), 200, None),
        ("deflate", zlib.compress(BODY), 200, None),
        ("br", BODY, 400, "Content-Encoding"),
        ("zstd", BODY, 400, "Content-Encoding"),
        ("gzip", BODY, 400, "body"),
        ("gzip", gzip.compress(BODY, mtime=0)[:-4], 400, "body"),
        ("deflate", zlib.compress(b" " * (17 << 20)), 413, "body"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_compressed_body_is_read_or_refused_in_json(server, encoding, body, status, field):
    answered, reply = server.call("/v1/completions", body, {"Content-Encoding": encoding})
    assert (answered, reply.get("error", {}).get("param")) == (status, field)


@pytest.mark.parametrize(("depth", "status"), [(64, 200), (65, 400), (50_000, 400)])
def test_json_may_nest_64_deep(server, depth, status):
    body = BODY[:-1] + b', "user": "[[[[", "metadata": ' + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}"
    answered, reply = server.call("/v1/completions", body)
    assert answered == status and (status == 200 or "nest more than 64 deep" in reply["error"]["message"])


@given(st.lists(st.text('\\"[a')), st.integers(2, 9))
def test_what_is_outside_strings_does_not_depend_on_where_a_body_is_cut(texts, size):
    with mock.patch.object(body_module, "_SCANNED_BYTES_AT_ONCE", size):
        counts, chunks = zip(*body_module._outside_strings(json.dumps(texts).encode()), strict=True)
    assert (counts[-1], b"".join(chunks).decode()) == (2 * len(texts), f"[{', ' * (len(texts) - 1)}]")


@pytest.mark.slow
def test_a_bad_chunk_after_a_good_one_gets_a_400(server):
    with socket.create_connection(("127.0.0.1", server.http_port), PATIENCE) as connection:
        connection.sendall(POST + b"Expect: 100-continue\r\nTransfer-Encoding: chunked\r\n\r\n1\r\n{\r\n")
        assert b" 100 " in connection.recv(100)
        connection.sendall(b"zz\r\n")
        assert b" 400 " in connection.recv(100)


@pytest.mark.slow
def test_a_router_takes_more_connections_than_the_soft_limit_that_it_started_with(processes, tiny_tokenizer):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    no_worker = tiny_tokenizer  # A router is live without one.
    front = processes.router(None, no_worker, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, hard)))
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(contextlib.closing(front.send("/health/live"))) for _ in range(100)]
        assert [each.getresponse().status for each in connections] == [200] * 100
