"""A router's last answers, after SIGTERM."""

import contextlib
import http.client
import json
import socket
import ssl
import subprocess

import pytest
import trustme

from tests.support.servers import PATIENCE, Processes, read_response


@pytest.fixture(scope="module")
def worker(tiny):
    with Processes() as processes:
        yield processes.service("worker", tiny, "--cpu-threads=1").address


@pytest.mark.slow
@pytest.mark.parametrize("tls", [False, True])
def test_a_large_answer_reaches_a_slow_reader_whole(processes, worker, tmp_path, tls):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "both.pem")
    flags = [f"--shutdown-timeout={PATIENCE}", *[f"--ssl-certfile={tmp_path}/both.pem"] * tls]
    front = processes.router(None, worker, flags=flags)
    front.process.expect("HTTP  http")

    client = http.client.HTTPConnection("127.0.0.1", front.http_port)
    client.sock = socket.socket()
    client.sock.settimeout(PATIENCE)
    # Small segments keep the kernel's buffers small on both sides, as on a real network.
    client.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1000)
    client.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.sock.connect(("127.0.0.1", front.http_port))
    if tls:
        client.sock = context.wrap_socket(client.sock, server_hostname="127.0.0.1")
    with contextlib.closing(client):
        request = {"prompt": [1], "max_tokens": 1000, "ignore_eos": True, "logprobs": 20}
        client.request("POST", "/v1/completions", json.dumps(request))
        response = client.getresponse()
        front.process.popen.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            front.process.popen.wait(2)
        assert json.load(response)["usage"]["completion_tokens"] == 1000
        assert front.process.wait() == 0


def test_a_request_that_still_waits_for_a_tokenizer_is_told(processes, worker, tiny):
    tokenizer = processes.service("tokenizer", tiny)
    front = processes.router(tokenizer.address, worker, flags=["--shutdown-timeout=0"])
    front.await_health(200)
    tokenizer.popen.kill()
    front.await_health(503)
    waiting = front.send("/v1/completions", {"prompt": "Oak"})
    front.await_health(503)  # By the time it answers a later connection, it has read that one.
    front.process.popen.terminate()
    status, reply = read_response(waiting)
    assert (status, reply["error"]["message"]) == (503, "this router is shutting down")
