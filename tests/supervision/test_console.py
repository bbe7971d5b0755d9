"""The log: its levels and times, and what a server does when it cannot be written."""

import contextlib
import datetime
import fcntl
import json
import os
import pty
import re
import resource
import socket
import subprocess
import sys

import psutil
import pytest
import trustme

from tests.support.servers import PATIENCE, Front, free_port, only_diagnosis, wait_for

ASK = {"prompt": [1, 2, 3], "max_tokens": 2}
FLOOD = """
import sys
from tokenyard.supervision.console.display import open_display
display = open_display("json", "info", "test")
for count in sys.stdin:
    for number in range(int(count)):
        display.say("x" * 200, number=number)
    display.close()
    print(file=sys.stderr, flush=True)
"""


@pytest.fixture
def unwritable():
    """Opens a descriptor that takes nothing, for one reason or another."""
    with contextlib.ExitStack() as stack:

        def open_one(why):
            if why == "disk full":
                return stack.enter_context(open("/dev/full", "wb")).fileno()
            reader, writer = os.pipe()
            stack.callback(os.close, writer)
            if why == "reader gone":
                os.close(reader)
            else:
                stack.callback(os.close, reader)
                os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
            return writer

        yield open_one


def await_port(process, port):
    def is_open():
        assert process.popen.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    wait_for(is_open, f"port {port}")


def check_serves(process, http_port):
    await_port(process, http_port)
    front = Front(process, http_port, 0)
    front.await_health(200)
    for _ in range(3):
        front.complete(**ASK)


@pytest.mark.slow
@pytest.mark.parametrize("why", ["reader gone", "disk full", "nobody reads"])
def test_serve_serves_on_and_obeys_sigterm(processes, tiny, unwritable, why):
    port, fd = free_port(), unwritable(why)
    flags = [
        f"--port={port}",
        "--grpc-port=0",
        "--skip-tokenizer-init",
        "--enable-log-requests",
        "--preemption-mode=swap",
    ]
    server = processes.start("serve", tiny, *flags, stdout=fd, stderr=fd)
    check_serves(server, port)
    server.popen.terminate()
    assert server.wait() == 0


@pytest.mark.slow
def test_services_that_run_alone_do_too(processes, tiny, unwritable):
    ports = {name: free_port() for name in ("router", "worker", "tokenizer")}
    peers = [f"--{name}-address=127.0.0.1:{ports[name]}" for name in ("worker", "tokenizer")]
    own = {
        "router": [*peers, "--grpc-port=0", "--enable-log-requests"],
        "worker": [tiny, "--preemption-mode=swap"],  # Its notice is stuck in the pipe while the worker forks.
        "tokenizer": [tiny],
    }
    fds = map(unwritable, ("nobody reads", "nobody reads", "reader gone"))
    services = [
        processes.start(name, *own[name], f"--port={ports[name]}", stdout=fd, stderr=fd)
        for name, fd in zip(ports, fds, strict=True)
    ]
    check_serves(services[0], ports["router"])
    for service in services:
        service.popen.terminate()
    assert [service.wait() for service in services] == [0, 0, 0]


def test_compiled_code_does_not_wait_for_the_pipe_either(processes, unwritable, tmp_path):
    """gRPC writes a line for each bad handshake, before it hangs up."""
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "own.pem")
    port, fd = free_port(), unwritable("nobody reads")
    flags = [f"--worker-address=127.0.0.1:{free_port()}", "--skip-tokenizer-init", f"--ssl-certfile={tmp_path}/own.pem"]
    router = processes.start("router", "--port=0", f"--grpc-port={port}", *flags, stdout=fd, stderr=fd)
    await_port(router, port)
    with socket.create_connection(("127.0.0.1", port), PATIENCE / 4) as client, contextlib.suppress(ConnectionError):
        client.sendall(b"this is not TLS, nor even HTTP\r\n\r\n")
        while client.recv(4096):
            pass


@pytest.mark.slow
@pytest.mark.parametrize("command", ["serve", "worker"])
def test_a_diagnosis_is_printed_although_standard_output_is_stuck(processes, unwritable, command):
    process = processes.start(
        command, "./absent", "--port=0", "--preemption-mode=swap", stdout=unwritable("nobody reads")
    )
    assert "no folder" in only_diagnosis(process)


def flood(process, lines):
    process.stdin.write(b"%d\n" % lines)
    process.stdin.flush()
    assert process.stderr.readline() == b"\n"


def test_a_reader_that_comes_back_is_told_how_many_lines_it_lost():
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", FLOOD], **pipes) as process:
        flood(process, 10_000)
        seen = dropped = 0
        while seen + dropped < 10_000:
            line = json.loads(process.stdout.readline())
            assert line.get("number", seen + dropped) == seen + dropped
            seen, dropped = seen + ("number" in line), dropped + line.get("dropped_lines", 0)
        assert dropped and line["number"] == 9999


def test_a_disk_that_has_room_again_gets_the_count_on_a_line_of_its_own(tmp_path):
    pipes, log = dict.fromkeys(("stdin", "stderr"), subprocess.PIPE), tmp_path / "log"
    with log.open("wb") as file, subprocess.Popen([sys.executable, "-c", FLOOD], stdout=file, **pipes) as process:
        flood(process, 1)
        for room, lines in ((log.stat().st_size + 50, 5), (resource.RLIM_INFINITY, 1)):
            psutil.Process(process.pid).rlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
            flood(process, lines)
    _, cut, loss, last = log.read_text().splitlines()
    assert (len(cut), json.loads(loss)["dropped_lines"], json.loads(last)["number"]) == (50, 5, 0)


def test_lines_have_a_time_and_a_level_and_the_ready_message_is_printed_at_any(processes, tiny):
    front = processes.serve(tiny, "--skip-tokenizer-init", "--log-level=warning", "--enable-log-requests")
    front.complete(**ASK)
    front.complete(**ASK, **{"%s%(x)d\n\x1b[2J": 1})
    time, text = front.process.expect(r"(?m)^(\S+) WARNING (.*%s%\(x\)d.*)\n").groups()
    assert datetime.datetime.fromisoformat(time).tzinfo and "[2J" in text and text.isprintable()
    assert " INFO " not in front.process.output and re.search(r"(?m)^Tokenyard is ready", front.process.output)


def test_a_terminal_gets_progress_bars_and_may_hang_up(processes, tiny):
    (screen, terminal), port, shown = pty.openpty(), free_port(), bytearray()
    flags = [f"--port={port}", "--grpc-port=0", "--skip-tokenizer-init", "--enable-log-requests"]
    server = processes.start("serve", tiny, *flags, stdout=terminal, stderr=terminal, env={"TERM": "xterm"})
    os.close(terminal)
    while b"Try it" not in shown:
        shown += os.read(screen, 4096)
    os.close(screen)
    assert re.search(r"(?s)loading weights.*━.*Tokenyard is ready", shown.decode(errors="replace"))
    check_serves(server, port)
    server.popen.terminate()
    assert server.wait() == 0
